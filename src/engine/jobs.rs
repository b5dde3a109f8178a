//! Finds stored jobs and acts on them.

use std::collections::{BTreeSet, HashMap};

use super::Client;
use super::table_set::TableSet;
use crate::error::{Error, Result};
use crate::job::{JobId, checked_name};
use crate::model::{
    Action, Bookmark, Count, DeadLetterGroup, JobDetail, JobFilter, JobInfo, JobState, Ordinal, Reason,
    StepInfo, WakeTopic,
};
use crate::store::{Search, Via};

/// How many groups [`Jobs::dead_letters`] returns at most.
const MOST_GROUPS: u32 = 10_000;
/// Each set of tables reports at least this many groups. With only as many as were asked for, a cause that is spread
/// over several sets would be counted short.
const FEWEST_GROUPS_READ: u32 = 1000;

/// The management API. [`Client::jobs`] commits each call by itself, and [`Within::jobs`](crate::Within::jobs) with the
/// caller's transaction, where it sees only the engine's own data source. Each change is logged.
pub struct Jobs<'a> {
    pub(super) client: &'a Client,
    pub(super) via: Via<'a>,
}

impl Jobs<'_> {
    /// A job with its payload and errors, or `None` if it has finished and no history is kept.
    pub fn get(&mut self, id: JobId) -> Result<Option<JobDetail>> {
        Ok(self.on_each_table_set(|tables, via| tables.store.job(via, id))?.into_iter().flatten().next())
    }

    /// The id of the stored job that has this [short id](JobId::short), if there is one.
    pub fn expand_id(&mut self, short: &str) -> Result<Option<JobId>> {
        let short = short.trim().to_lowercase();
        let Some(range) = JobId::range_of_short(&short) else { return Ok(None) };
        let ids = self.on_each_table_set(|tables, via| tables.store.ids_within(via, range))?;
        Ok(ids.into_iter().flatten().find(|id| id.short() == short))
    }

    /// Why a job has not run, or `None` if there is no such job.
    pub fn explain(&mut self, id: JobId) -> Result<Option<Reason>> {
        let client = self.client;
        Ok(self
            .on_each_table_set(|tables, via| explain_on(client, tables, via, id))?
            .into_iter()
            .flatten()
            .next())
    }

    /// Up to `limit` steps of a workflow, in the order in which they last moved on. For the next page, pass the last one.
    pub fn steps(&mut self, id: JobId, after: Option<&StepInfo>, limit: u32) -> Result<Vec<StepInfo>> {
        self.client.check_reach(&self.via)?;
        let after = after.map(|step| step.ordinal).unwrap_or_default();
        self.client.store().steps(&mut self.via, id, after, limit as usize)
    }

    /// As [`Jobs::steps`], but the latest first. For the next page, pass the last one's [place](StepInfo::place).
    pub fn latest_steps(&mut self, id: JobId, before: Option<u64>, limit: u32) -> Result<Vec<StepInfo>> {
        self.client.check_reach(&self.via)?;
        let before = Ordinal(before.and_then(|place| place.try_into().ok()).unwrap_or(i64::MAX));
        self.client.store().latest_steps(&mut self.via, id, before, limit as usize)
    }

    /// Has a workflow that is not running start again from the top, with its input and an empty history. A
    /// restart cannot be part of a caller's transaction.
    pub fn restart(&mut self, id: JobId) -> Result<()> {
        self.rewind(id, None)
    }

    /// Has a workflow that is not running forget one step and all that came after it, and go on from there. Without an
    /// occurrence, the step is the last of its name.
    ///
    /// It is an [`Error::Conflict`] once the workflow's compensations have begun.
    pub fn restart_from(&mut self, id: JobId, step: &str, occurrence: Option<u32>) -> Result<()> {
        self.rewind(id, Some((checked_name("step name", step)?.to_owned(), occurrence)))
    }

    fn rewind(&mut self, id: JobId, from: Option<(String, Option<u32>)>) -> Result<()> {
        // On MySQL, the deletion would lock the gaps in which other workflows write, until the caller commits.
        if matches!(self.via, Via::Caller(_)) {
            return Err(Error::Invalid(
                "a restart commits by itself, and cannot join a transaction".to_owned(),
            ));
        }
        self.client.check_write(&self.via)?;
        let place = from.as_ref().map_or("the top".to_owned(), |(name, _)| format!("the step {name:?}"));
        self.client.store().restart(id, from)?;
        let enqueuer = &self.client.table_sets().main.enqueuer;
        [WakeTopic::Async, WakeTopic::Recheck, WakeTopic::Notice]
            .into_iter()
            .for_each(|topic| enqueuer.announce(&self.via, topic));
        log::info!("the workflow {id} was restarted from {place}");
        Ok(())
    }

    /// Up to `limit` jobs. For the next page, pass the last one's bookmark.
    ///
    /// Without a state in the filter, they are in the order of enqueueing. With one they are by due time: the latest
    /// first if that state [has ended](crate::JobState::has_ended), and else the soonest.
    pub fn find(&mut self, filter: &JobFilter, after: Option<Bookmark>, limit: u32) -> Result<Vec<JobInfo>> {
        let search = Search { filter: filter.clone(), tasks: None, after, limit: limit as usize };
        let mut jobs =
            self.on_each_table_set(|tables, via| tables.store.find_jobs(via, search.clone()))?.concat();
        jobs.sort_by(|a, b| filter.compare(a.bookmark, b.bookmark));
        jobs.truncate(search.limit);
        Ok(jobs)
    }

    /// Counts the jobs of a filter, and stops at `limit`.
    pub fn count(&mut self, filter: &JobFilter, limit: u32) -> Result<Count> {
        let search = Search { filter: filter.clone(), limit: limit as usize, ..Search::default() };
        let counts = self.on_each_table_set(|tables, via| tables.store.count_jobs(via, search.clone()))?;
        Ok(Count::up_to(counts.iter().sum(), search.limit))
    }

    /// The 10,000 [largest groups](Jobs::largest_dead_letter_groups) of dead letters.
    pub fn dead_letters(&mut self) -> Result<Vec<DeadLetterGroup>> {
        self.largest_dead_letter_groups(MOST_GROUPS)
    }

    /// Groups the dead letters of every age by type and cause, and returns up to `limit` groups, largest first.
    ///
    /// Beyond 300,000 dead letters, the groups are estimated from an even sample of 100,000, which can miss the smallest.
    pub fn largest_dead_letter_groups(&mut self, limit: u32) -> Result<Vec<DeadLetterGroup>> {
        let per_table_set = limit.max(FEWEST_GROUPS_READ);
        let mut groups =
            self.on_each_table_set(|tables, via| tables.store.dead_letters(via, per_table_set))?.concat();
        groups.sort_by(|a, b| (&a.job_type, &a.cause).cmp(&(&b.job_type, &b.cause)));
        groups.dedup_by(|other, kept| {
            let is_same = (&other.job_type, &other.cause) == (&kept.job_type, &kept.cause);
            if is_same {
                (kept.count, kept.latest_at) =
                    (kept.count + other.count, kept.latest_at.max(other.latest_at));
            }
            is_same
        });
        groups.sort_by_key(|group| std::cmp::Reverse((group.count.number(), group.latest_at)));
        groups.truncate(limit as usize);
        Ok(groups)
    }

    /// Acts on one job, or gives an error and changes nothing.
    ///
    /// [`Error::NotFound`] means that the job has ended and no history is kept. [`Error::WrongState`] and
    /// [`Error::Conflict`] mean that the action does not fit it.
    pub fn apply(&mut self, id: JobId, action: Action) -> Result<()> {
        if self.client.own_job(&self.via) == Some(id) {
            return Err(own_job_refusal());
        }
        match self.apply_where(&JobFilter::id(id), action)? {
            (0, refusal) => Err(refusal.unwrap_or_else(|| gone(id))),
            _ => Ok(()),
        }
    }

    /// Cancels a job, and says whether that came in time. False if it had finished, died or been cancelled.
    ///
    /// When it did, a transactional handler that is running the job can no longer commit. Any other is told to
    /// stop, and may have done some or all of its work. A workflow starts no further step, and compensates.
    pub fn cancel(&mut self, id: JobId) -> Result<bool> {
        match self.apply(id, Action::Cancel) {
            Err(Error::NotFound(_) | Error::WrongState { .. }) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Acts on every job of the filter that the action fits, and returns how many those were. A transactional
    /// handler's own job is never among them. Outside a caller's transaction, it commits in steps.
    pub fn apply_all(&mut self, filter: &JobFilter, action: Action) -> Result<u64> {
        Ok(self.apply_where(filter, action)?.0)
    }

    /// Counts the jobs of a filter that are in a state which the action fits, up to `limit` in each.
    pub fn preview(&mut self, filter: &JobFilter, action: Action, limit: u32) -> Result<Count> {
        narrow(filter, action)
            .try_fold(Count::Exactly(0), |sum, filter| Ok(sum + self.count(&filter, limit)?))
    }

    /// The ids of up to `limit` jobs of a filter that are in a state which the action fits.
    ///
    /// Show them to a person, and pass them to [`Jobs::apply_each`]. Jobs that arrive in between are then left alone.
    pub fn select(&mut self, filter: &JobFilter, action: Action, limit: u32) -> Result<Vec<JobId>> {
        let mut ids = BTreeSet::new();
        for filter in narrow(filter, action) {
            let search =
                Search { filter, limit: (limit as usize).saturating_sub(ids.len()), ..Search::default() };
            ids.extend(
                self.on_each_table_set(|tables, via| tables.store.find_ids(via, search.clone()))?.concat(),
            );
        }
        Ok(ids.into_iter().take(limit as usize).collect())
    }

    /// Acts on these jobs, or with a `state` on those that are still in it. It returns the error that [`Jobs::apply`]
    /// would give for each that it left alone. Outside a caller's transaction, it commits in steps.
    pub fn apply_each(
        &mut self,
        ids: &[JobId],
        state: Option<JobState>,
        action: Action,
    ) -> Result<Vec<Error>> {
        self.client.check_write(&self.via)?;
        let mut ids = BTreeSet::from_iter(ids.iter().copied());
        let own_job = self.client.own_job(&self.via).filter(|id| ids.remove(id));
        let ids = Vec::from_iter(ids);
        let results = self.on_each_table_set(|tables, via| {
            let results = tables.store.apply_each(via, &ids, state, action)?;
            announce(tables, via, results.iter().any(|(_, result)| result.is_ok()));
            Ok(results)
        })?;
        let mut results: HashMap<_, _> = results.into_iter().flatten().collect();
        let refusals: Vec<_> = ids
            .iter()
            .filter_map(|&id| results.remove(&id).map_or_else(|| Some(gone(id)), Result::err))
            .collect();
        log::info!("{action:?} was applied to {} of {} chosen jobs", ids.len() - refusals.len(), ids.len());
        Ok(refusals.into_iter().chain(own_job.map(|_| own_job_refusal())).collect())
    }

    fn apply_where(&mut self, filter: &JobFilter, action: Action) -> Result<(u64, Option<Error>)> {
        self.client.check_write(&self.via)?;
        let own_job = self.client.own_job(&self.via);
        let results = self.on_each_table_set(|tables, via| {
            let result = tables.store.apply(via, filter, action, own_job)?;
            announce(tables, via, result.0 > 0);
            Ok(result)
        })?;
        let changed = results.iter().map(|(changed, _)| changed).sum();
        if changed > 0 {
            log::info!("{action:?} was applied to {changed} of the jobs with {filter}");
        }
        Ok((changed, results.into_iter().find_map(|(_, refusal)| refusal)))
    }

    fn on_each_table_set<T>(&mut self, act: impl Fn(&TableSet, &mut Via<'_>) -> Result<T>) -> Result<Vec<T>> {
        let is_callers = matches!(self.via, Via::Caller(_));
        self.client.check_reach(&self.via)?;
        let table_sets = self
            .client
            .table_sets()
            .all()?
            .into_iter()
            .filter(|tables| !is_callers || tables.data_source.is_none());
        table_sets.map(|tables| act(&tables, &mut self.via)).collect()
    }
}

/// The filter once for each state that both it and the action allow.
fn narrow(filter: &JobFilter, action: Action) -> impl Iterator<Item = JobFilter> {
    let states = action.states().iter().filter(|&&state| filter.state.is_none_or(|wanted| wanted == state));
    states.map(|&state| JobFilter { state: Some(state), ..filter.clone() })
}

fn announce(tables: &TableSet, via: &Via<'_>, has_changed: bool) {
    WakeTopic::ALL.into_iter().filter(|_| has_changed).for_each(|topic| tables.enqueuer.announce(via, topic));
}

fn gone(id: JobId) -> Error {
    Error::NotFound(format!("there is no job {id}; it may have finished"))
}

fn own_job_refusal() -> Error {
    Error::Conflict("a handler acts on its own job by what it returns".to_owned())
}

/// An instance without threads for a scheduler registers only in the engine's own tables. Its declarations count for
/// that scheduler's tasks all the same, so they are passed along.
pub(super) fn explain_on(
    client: &Client,
    tables: &TableSet,
    via: &mut Via<'_>,
    id: JobId,
) -> Result<Option<Reason>> {
    let is_main = std::ptr::eq(tables, &*client.table_sets().main);
    tables.store.explain(via, id, if is_main { Vec::new() } else { client.instances()? })
}
