//! What an acquisition thread remembers about the table between polls, and which lanes it claims from next.
//!
//! Each claim resumes where the last one ended, so it never walks over the index entries of finished jobs.
//!
//! The lanes that may be claimed from stand in a line, and one that is served goes to its back. So does a new one, or a
//! stream of new queues would starve the others. Only a poll goes through all lanes, so a claim costs the same however
//! many queues there are.

mod heads;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::heads::join_tenants;
pub(crate) use self::heads::keep_highest;
use crate::executor::policy::ranking::Group;
use crate::executor::policy::rests::Rests;
use crate::executor::policy::{PoolKind, Ranking, SourceId};
use crate::job::QueueName;
use crate::model::{Claim, LARGE_CLAIM, Lane, Position, Rotation, Slice};
use crate::time::DbTime;

/// How many of the lanes that have run dry are tried again at a wake-up. Each may cost a claim that finds nothing.
const MOST_REOPENED: usize = 128;

pub(crate) struct Lanes {
    ranking: Arc<Ranking>,
    source_id: SourceId,
    /// Sorted by group, and then by falling priority.
    cursors: Vec<Cursor>,
    groups: HashMap<Group, Range<usize>>,
    /// For each pool, the line of the lanes that share claims and the line of those that are claimed apart. Of each group,
    /// only the due lanes of the highest priority are in line.
    lines: [[BTreeSet<Place>; 2]; 2],
    /// The open lanes whose first job is not due yet.
    upcoming: BTreeSet<(DbTime, usize)>,
    /// The lanes that have run dry, the latest last.
    dry: Vec<usize>,
    /// The groups in which the other acquisition thread has more urgent jobs.
    outranked: HashSet<Group>,
    other_has_polled: bool,
    rests: Rests,
    /// The queues that have lanes whose jobs are all held back by their tenants' limits.
    holds: Rests,
    /// The time up to which jobs count as due.
    due_by: DbTime,
    last_turn: u64,
    last_turn_of_pool: [u64; 2],
}

/// A lane's turn, its first job's position, which breaks ties, and its index.
type Place = (u64, Position, usize);

struct Cursor {
    lane: Arc<Lane>,
    target: Target,
    from: Position,
    /// False once a claim has reached its end.
    is_open: bool,
    /// Whether the other acquisition thread has due jobs of a higher priority in this group.
    is_outranked: bool,
    turn: u64,
    gave_jobs: bool,
    may_skip: bool,
    /// Whether its last claim left only jobs that their tenants' limits hold back.
    is_held: bool,
    rotation: Rotation,
}

impl Cursor {
    fn new(lane: Lane, target: Target, turn: u64) -> Self {
        Self {
            lane: lane.into(),
            target,
            from: Position::START,
            is_open: true,
            is_outranked: false,
            turn,
            gave_jobs: false,
            may_skip: true,
            is_held: false,
            rotation: Rotation::default(),
        }
    }

    fn is_claimed_apart(&self) -> bool {
        self.lane.has_port || self.is_claimed_alone()
    }

    fn is_claimed_alone(&self) -> bool {
        self.lane.has_tenants || self.target.batch_size > 1
    }

    fn group(&self) -> Group {
        (self.lane.queue.clone(), self.target.pool)
    }

    fn is_due(&self, due_by: DbTime) -> bool {
        self.is_open && self.from.due_at <= due_by
    }
}

/// Who runs a lane's jobs.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub handler: usize,
    pub pool: PoolKind,
    /// The most jobs that one call of the handler takes.
    pub batch_size: usize,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub slices: Vec<Slice>,
    pub targets: Vec<Target>,
    cursors: Vec<usize>,
    pub rotation: Rotation,
    pub most: usize,
}

impl Lanes {
    pub fn new(ranking: Arc<Ranking>, source_id: SourceId) -> Self {
        Self {
            ranking,
            source_id,
            cursors: Vec::new(),
            groups: HashMap::new(),
            lines: Default::default(),
            upcoming: BTreeSet::new(),
            dry: Vec::new(),
            outranked: HashSet::new(),
            other_has_polled: false,
            rests: Rests::default(),
            holds: Rests::default(),
            due_by: DbTime::default(),
            last_turn: 0,
            last_turn_of_pool: [0; 2],
        }
    }

    /// Starts again from a poll. A lane that has just run dry is kept, in case [`Lanes::reopen`] needs it.
    pub fn rewind(&mut self, heads: impl IntoIterator<Item = (Lane, Position, Target)>, due_by: DbTime) {
        let mut known: HashMap<_, _> =
            self.cursors.drain(..).map(|cursor| (cursor.lane.clone(), cursor)).collect();
        // A new lane goes just ahead of the lane that was served last, so it does not wait for a lone backlog's claim.
        let new_turn = self.last_turn.saturating_sub(1);
        for (lane, from, target, without_tenant) in join_tenants(heads.into_iter().collect()) {
            let mut cursor = known.remove(&lane).unwrap_or_else(|| Cursor::new(lane, target, new_turn));
            (cursor.from, cursor.rotation.without_tenant) = (from, without_tenant);
            self.cursors.push(Cursor { is_open: true, is_outranked: false, gave_jobs: false, ..cursor });
        }
        let dry = known.into_values().filter(|cursor| cursor.gave_jobs);
        self.cursors.extend(dry.map(|cursor| Cursor { is_open: false, gave_jobs: false, ..cursor }));
        self.cursors.sort_by_cached_key(|cursor| (cursor.group(), Reverse(cursor.lane.priority)));

        let mut gone = std::mem::take(&mut self.groups);
        (self.lines, self.upcoming, self.dry, self.due_by) =
            (Default::default(), BTreeSet::new(), vec![], due_by);
        for index in 0..self.cursors.len() {
            self.groups.entry(self.cursors[index].group()).or_insert(index..index).end += 1;
            self.set_aside_unless_due(index);
        }
        self.dry.sort_by_key(|&index| self.cursors[index].turn);
        gone.extend(self.groups.clone());
        gone.keys().for_each(|group| self.review(group));
    }

    /// Has the next claims look for new jobs at the ends of the known lanes. That finds most of them while a poll
    /// would cost too much.
    ///
    /// It opens whole groups, or a routine lane could go ahead of an urgent one.
    pub fn reopen(&mut self) {
        let latest = self.dry.split_off(self.dry.len().saturating_sub(MOST_REOPENED));
        let groups = HashSet::<_>::from_iter(latest.into_iter().map(|index| self.cursors[index].group()));
        groups.iter().for_each(|group| self.open(group));
    }

    fn open(&mut self, group: &Group) {
        for index in self.groups.get(group).cloned().unwrap_or_default() {
            self.cursors[index].is_open = true;
            self.set_aside_unless_due(index);
        }
        self.review(group);
    }

    /// Has the next claims look behind the tenants' cursors.
    pub fn rewind_tenants(&mut self) {
        self.cursors.iter_mut().for_each(|cursor| cursor.rotation.rewind());
    }

    /// How many lanes have only jobs that are held back. A poll must see past these to the lower priorities.
    pub fn held(&self) -> usize {
        self.cursors.iter().filter(|cursor| cursor.is_held).count()
    }

    /// Puts the lanes in line whose first jobs have come due.
    pub fn catch_up(&mut self, due_by: DbTime) {
        self.due_by = self.due_by.max(due_by);
        while let Some(&(_, index)) = self.upcoming.first().filter(|(due_at, _)| *due_at <= self.due_by) {
            self.upcoming.pop_first();
            self.review(&self.cursors[index].group());
        }
    }

    /// Takes in what the other acquisition thread has posted, and says whether that must be woken to do the same.
    pub fn exchange(&mut self) -> bool {
        let exchange = self.ranking.exchange(self.source_id);
        self.other_has_polled = exchange.other_has_polled;
        exchange.changed.iter().for_each(|group| self.review(group));
        exchange.must_wake_other
    }

    /// Whether any lane has due jobs that it may claim now, or once the other thread has claimed its own.
    pub fn has_due_jobs(&self) -> bool {
        !self.outranked.is_empty() || self.lines.iter().flatten().any(|line| !line.is_empty())
    }

    /// Leaves a port's queue alone for a time, after the port has refused a claim. That was the queue's turn all the same.
    /// Otherwise, with many full ports, one of them would always be first in line.
    pub fn rest(&mut self, plan: &Plan, length: Duration) {
        let group = self.cursors[plan.cursors[0]].group();
        self.rests.begin(&group.0, length);
        self.review_queue(&group.0);
        self.groups[&group].clone().for_each(|index| self.send_to_back(index));
    }

    #[cfg(feature = "test-kit")]
    pub fn rests(&self) -> impl Iterator<Item = (&QueueName, Duration)> {
        self.rests.all().chain(self.holds.all())
    }

    /// Ends the rests that are over and those of the ports that have a free slot, and returns when the next will end.
    pub fn end_rests(&mut self, now: Instant, freed: impl IntoIterator<Item = QueueName>) -> Option<Instant> {
        let freed = Vec::from_iter(freed);
        for queue in self.rests.end_over(now, &freed) {
            self.review_queue(&queue);
        }
        for queue in self.holds.end_over(now, &freed) {
            PoolKind::ALL.into_iter().for_each(|pool| self.open(&(queue.clone(), pool)));
        }
        self.rests.next_end().into_iter().chain(self.holds.next_end()).min()
    }

    /// The pools that have jobs to claim, the one that has waited longer first.
    pub fn pools_with_work(&self) -> Vec<PoolKind> {
        let has_work = |pool: &PoolKind| self.other_has_polled && self.first_in_line(*pool).is_some();
        let mut pools: Vec<_> = PoolKind::ALL.into_iter().filter(has_work).collect();
        pools.sort_by_key(|&pool| self.last_turn_of_pool[pool as usize]);
        pools
    }

    pub fn next_due_after(&self, time: DbTime) -> Option<DbTime> {
        self.upcoming.iter().map(|&(due_at, _)| due_at).find(|&due_at| due_at > time)
    }

    /// Plans a claim for a pool that has work. A port's queue is claimed by itself, and so is a lane that has tenants or a
    /// batch handler. A batch needs only one worker's place, so its claim may exceed `most`. All other lanes that are
    /// in line share a claim. A lane that is alone gets the whole claim, and the next priority fills what it leaves.
    /// More than `spread` lanes share a claim only if they are too short to fill it.
    pub fn plan(&self, pool: PoolKind, most: usize, spread: usize) -> Plan {
        let mut plan = Plan { most, ..Plan::default() };
        let Some(index) = self.first_in_line(pool) else { return plan };
        let first = &self.cursors[index];
        if first.is_claimed_alone() {
            plan.most = most.max(first.target.batch_size);
            self.share(&mut plan, [index].into_iter(), spread);
            return Plan { rotation: first.rotation.clone(), ..plan };
        }
        let (has_port, line) = (first.lane.has_port, &self.lines[pool as usize][0]);
        if !has_port && line.len() > 1 {
            self.share(&mut plan, line.iter().map(|&(.., index)| index), spread);
            return plan;
        }
        // A lane that was found before its queue got a port is still known without one, and must not join a claim.
        let may_claim = |&index: &usize| {
            let cursor = &self.cursors[index];
            let is_in_the_way = cursor.is_held && cursor.lane != first.lane;
            cursor.is_due(self.due_by)
                && !cursor.is_outranked
                && !is_in_the_way
                && cursor.lane.has_port == has_port
        };
        let mut group: Vec<_> = self.groups[&first.group()].clone().filter(may_claim).collect();
        let priority = |index: usize| self.cursors[index].lane.priority;
        group.sort_by_key(|&index| (Reverse(priority(index)), self.place(index)));
        // The lanes behind one that is claimed alone must not go ahead of it.
        group.truncate(group.iter().take_while(|&&index| !self.cursors[index].is_claimed_alone()).count());
        for sharing in group.chunk_by(|&a, &b| priority(a) == priority(b)).take(most) {
            self.share(&mut plan, sharing.iter().copied(), spread);
            if sharing.len() > 1 {
                break;
            }
        }
        plan
    }

    /// Takes in the answer to a claim, and says whether a poll may find more. `None` if the queue's port has refused it.
    pub fn take_in(&mut self, plan: &mut Plan, claim: &mut Claim) -> Option<bool> {
        plan.most = claim.allowance.unwrap_or(Ok(plan.most)).map_err(|wait| self.rest(plan, wait)).ok()?;
        let any_dry = match claim.rotation.take() {
            Some((rotation, is_dry)) => {
                self.rotate(plan, rotation, is_dry, !claim.jobs.is_empty());
                is_dry
            }
            None => self.advance(plan, claim.jobs.iter().map(|job| (job.slice, job.position()))),
        };
        claim.held_for.into_iter().for_each(|length| self.hold(plan, length));
        // A poll would only show the jobs that are held back again.
        Some(any_dry && claim.held_for.is_none())
    }

    /// Moves past what a claim took from each slice, and says whether any lane ran dry.
    pub fn advance(&mut self, plan: &Plan, taken: impl Iterator<Item = (usize, Position)>) -> bool {
        let mut reached: Vec<_> = plan.slices.iter().map(|slice| (0, slice.from)).collect();
        for (slice, position) in taken {
            let (count, from) = reached[slice];
            reached[slice] = (count + 1, position.next().max(from));
        }
        let (mut wanted, mut any_dry) = (plan.most, false);
        for ((slice, &index), (count, from)) in plan.slices.iter().zip(&plan.cursors).zip(reached) {
            if wanted == 0 {
                break;
            }
            let is_open = count == slice.limit.min(wanted);
            self.end_turn(index, |cursor| {
                (cursor.from, cursor.is_open, cursor.may_skip) = (from, is_open, count >= LARGE_CLAIM);
                cursor.gave_jobs |= count > 0;
            });
            any_dry |= !is_open;
            wanted -= count;
        }
        any_dry
    }

    /// As [`Lanes::advance`], for a lane that has tenants.
    pub fn rotate(&mut self, plan: &Plan, mut rotation: Rotation, is_dry: bool, gave_jobs: bool) {
        // The lane's head may lie behind a cursor.
        if is_dry && !gave_jobs && !self.cursors[plan.cursors[0]].is_held {
            rotation.rewind();
        }
        self.end_turn(plan.cursors[0], |cursor| {
            (cursor.rotation, cursor.is_open) = (rotation, !is_dry);
            cursor.gave_jobs |= gave_jobs;
        });
    }

    /// Leaves a claim's lanes alone for a time, because their tenants' limits hold back what they have left. Unlike a
    /// rest, it lets the queue's other lanes go on, and a poll or a wake-up ends it, because new jobs may be another tenant's.
    pub fn hold(&mut self, plan: &Plan, length: Duration) {
        self.holds.begin_unless_shorter(&plan.slices[0].lane.queue, length);
        for &index in &plan.cursors {
            self.end_turn(index, |cursor| (cursor.is_open, cursor.is_held) = (false, true));
        }
    }

    /// Changes a lane that has had its turn, and sends it to the back of the line if it has more to give.
    fn end_turn(&mut self, index: usize, change: impl FnOnce(&mut Cursor)) {
        let was_in_line = self.set_in_line(index, false);
        self.send_to_back(index);
        let was_held = std::mem::take(&mut self.cursors[index].is_held);
        change(&mut self.cursors[index]);
        match self.set_aside_unless_due(index) || was_held {
            true => self.review(&self.cursors[index].group()),
            false => _ = self.set_in_line(index, was_in_line),
        }
    }

    fn share(&self, plan: &mut Plan, sharing: impl ExactSizeIterator<Item = usize>, spread: usize) {
        let limit = plan.most.div_ceil(sharing.len().min(spread));
        for index in sharing.take(plan.most) {
            let Cursor { ref lane, from, may_skip, target, .. } = self.cursors[index];
            plan.slices.push(Slice { lane: lane.clone(), from, limit, may_skip });
            plan.targets.push(target);
            plan.cursors.push(index);
        }
    }

    /// The lane must be out of line meanwhile. Turns go up by two, which leaves a place for new lanes.
    fn send_to_back(&mut self, index: usize) {
        self.last_turn += 2;
        self.cursors[index].turn = self.last_turn;
        self.last_turn_of_pool[self.cursors[index].target.pool as usize] = self.last_turn;
    }

    fn first_in_line(&self, pool: PoolKind) -> Option<usize> {
        self.lines[pool as usize].iter().filter_map(BTreeSet::first).min().map(|&(.., index)| index)
    }

    fn place(&self, index: usize) -> Place {
        (self.cursors[index].turn, self.cursors[index].from, index)
    }

    /// Says whether that changed anything.
    fn set_in_line(&mut self, index: usize, is_in_line: bool) -> bool {
        let (place, cursor) = (self.place(index), &self.cursors[index]);
        let line = &mut self.lines[cursor.target.pool as usize][usize::from(cursor.is_claimed_apart())];
        if is_in_line { line.insert(place) } else { line.remove(&place) }
    }

    /// Remembers a lane that has nothing due for whatever may change that, and says whether it is such a lane.
    fn set_aside_unless_due(&mut self, index: usize) -> bool {
        let cursor = &self.cursors[index];
        match (cursor.is_due(self.due_by), cursor.is_open) {
            (true, _) => return false,
            (false, true) => _ = self.upcoming.insert((cursor.from.due_at, index)),
            (false, false) => self.dry.push(index),
        }
        true
    }

    fn review_queue(&mut self, queue: &QueueName) {
        PoolKind::ALL.into_iter().for_each(|pool| self.review(&(queue.clone(), pool)));
    }

    /// Decides which of a group's lanes are in line. A group that waits for its port is posted all the same, so that
    /// the port's next slot goes by priority too.
    ///
    /// A lane that was held back takes its turn beside the lower priorities, and does not put them out of line. Every
    /// wake-up opens it again, so they could otherwise starve.
    fn review(&mut self, group: &Group) {
        let (lanes, due_by) = (self.groups.get(group).cloned().unwrap_or_default(), self.due_by);
        let first_due =
            self.cursors[lanes.clone()].iter().find(|cursor| cursor.is_due(due_by) && !cursor.is_held);
        let highest = first_due.map(|cursor| cursor.lane.priority);
        let rival = self.ranking.post(self.source_id, group, highest);
        match highest.is_some() && rival > highest {
            true => self.outranked.insert(group.clone()),
            false => self.outranked.remove(group),
        };
        let may_claim = !self.rests.has(&group.0);
        for index in lanes {
            let cursor = &mut self.cursors[index];
            cursor.is_outranked = rival > Some(cursor.lane.priority);
            let is_first =
                cursor.is_due(due_by) && !cursor.is_outranked && Some(cursor.lane.priority) >= highest;
            self.set_in_line(index, may_claim && is_first);
        }
    }
}

#[cfg(test)]
mod tests;
