//! What an acquisition thread remembers about the table between polls, and which lanes it claims from next.
//!
//! Each claim resumes where the last one ended, so it never walks over the index entries of finished jobs.
//!
//! The lanes that may be claimed from stand in a line, and one that is served goes to its back. So does a new one, or a
//! stream of new queues would starve the others. Only a poll goes through all lanes, so a claim costs the same however
//! many queues there are.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::executor::policy::ranking::Group;
use crate::executor::policy::rests::Rests;
use crate::executor::policy::{PoolKind, Ranking, SourceId};
use crate::job::QueueName;
use crate::model::{LARGE_CLAIM, Lane, Position, Slice};
use crate::time::DbTime;

/// How many of the lanes that have run dry are tried again at a wake-up. Each may cost a claim that finds nothing.
const MOST_REOPENED: usize = 128;

pub(crate) struct Lanes {
    ranking: Arc<Ranking>,
    source_id: SourceId,
    /// Sorted by group, and then by falling priority.
    cursors: Vec<Cursor>,
    groups: HashMap<Group, Range<usize>>,
    /// For each pool, the line of the lanes without a port and the line of those with one. Of each group, only the due
    /// lanes of the highest priority are in line.
    lines: [[BTreeSet<Place>; 2]; 2],
    /// The open lanes whose first job is not due yet.
    upcoming: BTreeSet<(DbTime, usize)>,
    /// The lanes that have run dry, the latest last.
    dry: Vec<usize>,
    /// The groups in which the other acquisition thread has more urgent jobs.
    outranked: HashSet<Group>,
    other_has_polled: bool,
    rests: Rests,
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
}

impl Cursor {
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
}

pub(crate) struct Plan {
    pub slices: Vec<Slice>,
    pub targets: Vec<Target>,
    cursors: Vec<usize>,
    pub most: usize,
}

/// Drops the lanes below the `depth` highest due priorities of their queue. A poll reports no more than that for each
/// type, so a lower lane might be claimed ahead of one that the poll left out.
pub(crate) fn keep_highest(heads: &mut Vec<(Lane, Position, Target)>, depth: usize, now: DbTime) {
    let mut priorities = HashMap::<_, Vec<_>>::new();
    for (lane, _, target) in heads.iter().filter(|(_, head, _)| head.due_at <= now) {
        priorities.entry((lane.queue.clone(), target.pool as usize)).or_default().push(lane.priority);
    }
    priorities.retain(|_, priorities| priorities.len() >= depth);
    priorities.values_mut().for_each(|priorities| priorities.sort_unstable_by(|a, b| b.cmp(a)));
    heads.retain(|(lane, _, target)| {
        let reported = priorities.get(&(lane.queue.clone(), target.pool as usize));
        reported.is_none_or(|priorities| lane.priority >= priorities[depth - 1])
    });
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
        for (lane, from, target) in heads {
            let (turn, may_skip) = known.remove(&lane).map_or((new_turn, true), |it| (it.turn, it.may_skip));
            let (is_open, is_outranked, gave_jobs) = (true, false, false);
            let lane = lane.into();
            self.cursors.push(Cursor {
                lane,
                target,
                from,
                is_open,
                is_outranked,
                turn,
                gave_jobs,
                may_skip,
            });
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
        for group in HashSet::<_>::from_iter(latest.into_iter().map(|index| self.cursors[index].group())) {
            for index in self.groups[&group].clone() {
                self.cursors[index].is_open = true;
                self.set_aside_unless_due(index);
            }
            self.review(&group);
        }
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
        self.rests.all()
    }

    /// Ends the rests that are over and those of the ports that have a free slot, and returns when the next will end.
    pub fn end_rests(&mut self, now: Instant, freed: impl IntoIterator<Item = QueueName>) -> Option<Instant> {
        for queue in self.rests.over_by(now).into_iter().chain(freed) {
            if self.rests.end(&queue) {
                self.review_queue(&queue);
            }
        }
        self.rests.next_end()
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

    /// Plans a claim for a pool that has work. A port's queue is claimed by itself, and all other lanes that are in line
    /// share a claim. A lane that is alone gets the whole claim, and the next priority fills what it leaves. More than
    /// `spread` lanes share a claim only if they are too short to fill it.
    pub fn plan(&self, pool: PoolKind, most: usize, spread: usize) -> Plan {
        let mut plan = Plan { slices: Vec::new(), targets: Vec::new(), cursors: Vec::new(), most };
        let Some(first) = self.first_in_line(pool) else { return plan };
        let (has_port, line) = (first.lane.has_port, &self.lines[pool as usize][0]);
        if !has_port && line.len() > 1 {
            self.share(&mut plan, line.iter().map(|&(.., index)| index), spread);
            return plan;
        }
        // A lane that was found before its queue got a port is still known without one, and must not join a claim.
        let may_claim = |&index: &usize| {
            let cursor = &self.cursors[index];
            cursor.is_due(self.due_by) && !cursor.is_outranked && cursor.lane.has_port == has_port
        };
        let mut group: Vec<_> = self.groups[&first.group()].clone().filter(may_claim).collect();
        let priority = |index: usize| self.cursors[index].lane.priority;
        group.sort_by_key(|&index| (Reverse(priority(index)), self.place(index)));
        for sharing in group.chunk_by(|&a, &b| priority(a) == priority(b)).take(most) {
            self.share(&mut plan, sharing.iter().copied(), spread);
            if sharing.len() > 1 {
                break;
            }
        }
        plan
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
            let was_in_line = self.set_in_line(index, false);
            self.send_to_back(index);
            let cursor = &mut self.cursors[index];
            cursor.from = from;
            cursor.gave_jobs |= count > 0;
            cursor.may_skip = count >= LARGE_CLAIM;
            cursor.is_open = count == slice.limit.min(wanted);
            any_dry |= !cursor.is_open;
            wanted -= count;
            match self.set_aside_unless_due(index) {
                true => self.review(&self.cursors[index].group()),
                false => _ = self.set_in_line(index, was_in_line),
            }
        }
        any_dry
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

    fn first_in_line(&self, pool: PoolKind) -> Option<&Cursor> {
        let &(.., index) = self.lines[pool as usize].iter().filter_map(BTreeSet::first).min()?;
        Some(&self.cursors[index])
    }

    fn place(&self, index: usize) -> Place {
        (self.cursors[index].turn, self.cursors[index].from, index)
    }

    /// Says whether that changed anything.
    fn set_in_line(&mut self, index: usize, is_in_line: bool) -> bool {
        let (place, cursor) = (self.place(index), &self.cursors[index]);
        let line = &mut self.lines[cursor.target.pool as usize][usize::from(cursor.lane.has_port)];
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
    fn review(&mut self, group: &Group) {
        let (lanes, due_by) = (self.groups.get(group).cloned().unwrap_or_default(), self.due_by);
        let first_due = self.cursors[lanes.clone()].iter().find(|cursor| cursor.is_due(due_by));
        let highest = first_due.map(|cursor| cursor.lane.priority);
        let rival = self.ranking.post(self.source_id, group, highest);
        match highest.is_some() && rival > highest {
            true => self.outranked.insert(group.clone()),
            false => self.outranked.remove(group),
        };
        let may_claim = rival <= highest && !self.rests.has(&group.0);
        for index in lanes {
            let cursor = &mut self.cursors[index];
            cursor.is_outranked = rival > Some(cursor.lane.priority);
            let is_first = cursor.is_due(due_by) && Some(cursor.lane.priority) == highest;
            self.set_in_line(index, may_claim && is_first);
        }
    }
}

#[cfg(test)]
mod tests;
