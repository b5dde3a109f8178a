//! How the tenants of a lane take turns, as a pure decision.
//!
//! The index orders a lane's jobs by tenant, so the tenants that have ready jobs form a ring in the order of their names.
//! Each claim goes on round the ring from where the last one ended. Nothing about that is stored: every instance is fair
//! by itself, and so the cluster is too.

use crate::job::TenantName;
use crate::model::{LockToken, Position};

/// A claim is shared among at most this many tenants that have backlogs. Each costs a step through the index, which
/// takes as long as several jobs do.
const MOST_TURNS: usize = 64;
/// The most jobs in a claim that goes all round the ring.
const LARGEST_ROUND: usize = 1200;
/// How many tenants' cursors are kept, and after how many jobs one is used.
const MOST_CURSORS: usize = 16;
const JOBS_FOR_CURSOR: usize = 1000;

/// What an acquisition thread remembers about one lane's tenants between claims.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rotation {
    /// The next turn goes to the first tenant from this name on.
    next: String,
    /// What is left of the turn of the tenant `next`, if the last claim ended within it.
    owed: usize,
    /// Where the lane's jobs without a tenant begin, if it has any. They take their turn as [`TenantName::NONE`].
    pub without_tenant: Option<Position>,
    cursors: Vec<Cursor>,
    /// How often the claims have passed the end of the ring since one took a job.
    idle_rounds: u8,
    /// Whether the last claim ended before it had gone all round the ring.
    is_ring_long: bool,
}

/// How far a tenant with a large backlog has been served. Without it, each turn would walk over the index entries of
/// all its finished jobs.
#[derive(Clone, Debug)]
struct Cursor {
    tenant: TenantName,
    from: Position,
    jobs: usize,
}

/// A piece of the ring: the jobs from a position of the first name on, and those of later names before the last.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stretch {
    pub first: String,
    pub from: Position,
    pub before: String,
}

/// The search for the next tenants that have free jobs. It finds up to one job more than `quantum` of each, which shows
/// whether the tenant has more than a turn takes. It ends once those within the quantum add up to `most`.
pub(crate) struct Scan {
    pub stretches: Vec<Stretch>,
    pub quantum: usize,
    pub most: usize,
}

/// A free job that a [`Scan`] has found.
pub(crate) struct Candidate {
    /// Set for each tenant's first job alone.
    pub tenant: Option<TenantName>,
    /// The index of its stretch.
    pub stretch: usize,
    pub position: Position,
    pub token: LockToken,
}

/// The jobs that one statement is to lock for tenants' turns.
#[derive(Default)]
pub(crate) struct Shares<'a> {
    /// Jobs that a scan has found.
    pub found: Vec<(&'a TenantName, LockToken)>,
    /// Up to this many of a tenant's free jobs, from a position on.
    pub first_free: Vec<(&'a TenantName, Position, usize)>,
}

/// One tenant's part in a claim.
#[derive(Clone, Debug)]
pub(crate) struct Turn {
    pub tenant: TenantName,
    /// Its first free jobs, which are not locked yet.
    pub found: Vec<(Position, LockToken)>,
    pub may_have_more: bool,
    pub weight: usize,
    /// How many jobs its limits allow.
    pub allowed: usize,
    /// How many the claim is to take.
    pub share: usize,
}

/// How many jobs a turn has in a claim for this many, at the default weight.
pub(crate) fn quantum(most: usize) -> usize {
    most.div_ceil(MOST_TURNS)
}

/// The first text after a name. No name holds a control character, so this skips no other.
pub(crate) fn name_after(tenant: &TenantName) -> String {
    format!("{tenant}\u{1}")
}

impl Turn {
    pub fn new(tenant: TenantName) -> Self {
        Self { tenant, found: Vec::new(), may_have_more: false, weight: 1, allowed: 0, share: 0 }
    }

    /// The most that the claim may take.
    pub fn supply(&self) -> usize {
        if self.may_have_more { self.allowed } else { self.allowed.min(self.found.len()) }
    }

    /// Whether its limits keep it from getting all that it has.
    pub fn is_held_back(&self) -> bool {
        self.share == self.allowed && (self.may_have_more || self.found.len() > self.share)
    }
}

impl Scan {
    /// Goes on behind a tenant of this stretch.
    pub fn skip_past(&mut self, stretch: usize, tenant: &TenantName) {
        self.stretches.drain(..stretch);
        (self.stretches[0].first, self.stretches[0].from) = (name_after(tenant), Position::START);
    }
}

impl Rotation {
    /// The whole ring, from the next turn on. Each cursor begins a stretch. No free job lies before the lane's head, so
    /// even a cursor that has been rewound starts there.
    pub fn ring(&self, head: Position) -> Vec<Stretch> {
        // No name has as many bytes, so this follows them all.
        let end = char::MAX.to_string().repeat(51);
        let cursors = self.cursors.iter().filter(|cursor| cursor.jobs >= JOBS_FOR_CURSOR);
        let mut starts: Vec<_> = cursors.map(|cursor| (cursor.tenant.as_str(), cursor.from)).collect();
        starts.extend([(self.next.as_str(), Position::START), ("", Position::START)]);
        starts.sort_by_key(|&(name, _)| name);
        starts.dedup_by_key(|&mut (name, _)| name);
        let ends = starts.iter().skip(1).map(|&(name, _)| name).chain([end.as_str()]);
        let stretch = |(&(first, from), before): (&(&str, Position), &str)| Stretch {
            first: first.to_owned(),
            from: from.max(head),
            before: before.to_owned(),
        };
        let mut ring: Vec<_> = starts.iter().zip(ends).map(stretch).collect();
        let passed = ring.partition_point(|stretch| stretch.first < self.next);
        ring.rotate_left(passed);
        ring
    }

    /// A quiet tenant's job waits for the claim under way and then for its own, so claims are kept short. That is no use
    /// if it must wait for a round of many claims anyway.
    pub fn largest_claim(&self) -> usize {
        if self.is_ring_long { usize::MAX } else { LARGEST_ROUND }
    }

    /// Whether this tenant's turn comes after the end of the ring has been passed.
    pub fn is_past_the_end(&self, tenant: &TenantName) -> bool {
        tenant.as_str() < self.next.as_str()
    }

    /// Shares a claim among these turns, which are in the ring's order, and moves on to whoever is next. If they are
    /// the whole ring, it goes round as often as the claim has room for. It says whether any room is left.
    pub fn share(&mut self, turns: &mut [Turn], most: usize, quantum: usize, is_whole_ring: bool) -> bool {
        let is_resumed = turns.first().is_some_and(|turn| turn.tenant.as_str() == self.next);
        let mut owed = Some(std::mem::take(&mut self.owed)).filter(|&owed| owed > 0 && is_resumed);
        let (mut room, mut last, mut round) = (most, None, Vec::from_iter(0..turns.len()));
        while room > 0 && !round.is_empty() {
            round.retain(|&index| {
                let turn = &mut turns[index];
                if room > 0 {
                    let due = owed.take().unwrap_or(quantum * turn.weight).min(turn.supply() - turn.share);
                    let given = due.min(room);
                    (turn.share, room, last) = (turn.share + given, room - given, Some((index, due - given)));
                }
                is_whole_ring && turn.share < turn.supply()
            });
        }
        if let Some((index, owed)) = last {
            let tenant = &turns[index].tenant;
            self.idle_rounds += u8::from(self.is_past_the_end(tenant));
            (self.next, self.owed) = (if owed > 0 { tenant.to_string() } else { name_after(tenant) }, owed);
        }
        self.is_ring_long = !is_whole_ring;
        if room == most && is_whole_ring {
            self.idle_rounds = 2;
        }
        room > 0
    }

    /// Says, after a claim has locked this many jobs, whether the claims have gone all round the ring without getting
    /// one. A share does not count as a job, because another transaction may hold its rows.
    pub fn has_come_to_rest(&mut self, locked: usize) -> bool {
        let is_at_rest = locked == 0 && self.idle_rounds >= 2;
        if locked > 0 || is_at_rest {
            self.idle_rounds = 0;
        }
        is_at_rest
    }

    /// Notes that a claim has taken jobs of a tenant that may have more, and where the next begin.
    pub fn advance(&mut self, tenant: &TenantName, jobs: usize, from: Position) {
        match self.cursors.iter_mut().find(|cursor| cursor.tenant == *tenant) {
            Some(cursor) => (cursor.jobs, cursor.from) = (cursor.jobs + jobs, from),
            None => self.cursors.push(Cursor { tenant: tenant.clone(), from, jobs }),
        }
        self.cursors.sort_by_key(|cursor| std::cmp::Reverse(cursor.jobs));
        self.cursors.truncate(MOST_CURSORS);
    }

    /// Has the next claim start each tenant's jobs from the front. Only that finds a job behind a cursor, such as one
    /// that was released or committed late. The counts fade, so that the cursors go to the tenants that are busy now.
    pub fn rewind(&mut self) {
        for cursor in &mut self.cursors {
            (cursor.jobs, cursor.from) = (cursor.jobs / 2, Position::START);
        }
    }
}

#[cfg(test)]
mod tests;
