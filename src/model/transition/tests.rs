//! Properties that hold for every row and every event. The store's model test checks whole histories.

use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::job::{JobId, Missed, NewJob};
use crate::model::{LockToken, RunOutcome, WakeTopic};

const NOW: DbTime = DbTime(1_000_000);
const LATER: DbTime = DbTime(2_000_000);
const EARLIER: DbTime = DbTime(1);

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// A row of a plain job that keeps the invariants, with any mixture of options.
fn some_row(random: &mut Rng) -> JobRow {
    let mut job = NewJob::from_json("a", "0");
    job = match random.u8(..3) {
        0 => job.exclusive("k"),
        1 => job.exclusive_in_strict_order("k"),
        _ => job,
    };
    job = if random.bool() { job.unique_replacing("u") } else { job };
    job = if random.bool() { job.after_all([JobId::generate()]) } else { job };
    job = if random.bool() { job.on_dead(NewJob::from_json("b", "0")) } else { job };
    job = if random.bool() { job.tenant("t") } else { job };
    let job = job.into_valid().unwrap();
    let links = job.links.clone().unwrap_or_default();
    let state = match pick(random, &[&State::UNFINISHED[..], &State::ENDED].concat()) {
        State::Service | State::TenantAsync => State::Async,
        State::TenantTimer => State::Timer,
        State::Waiting | State::KeyTimer if links.exclusive.is_none() => State::Async,
        State::Joining if !links.is_join => State::Timer,
        state => state,
    };
    let state = stored_form(state, job.tenant.is_some(), true);
    let is_runnable = State::RUNNABLE.contains(&state);
    let locked_until = if is_runnable { pick(random, &[DbTime(0), EARLIER, NOW, LATER]) } else { DbTime(0) };
    let mut flags = initial_flags(&job);
    flags.set(Flags::CANCELLED, locked_until.0 > 0 && random.u8(..4) == 0);
    flags.set(Flags::STARTED, locked_until.0 > 0 && links.replaces && random.bool());
    flags.set(Flags::JOIN_MEMBER, random.bool());
    flags.set(Flags::FOLLOWED_UP, links.follow_up.is_some() && random.bool());
    let has_let_go = State::ENDED.contains(&state) || state == State::Dead && !links.is_strict;
    JobRow {
        token: LockToken::new(job.id, 1, 1),
        state,
        due_at: if state.is_async() || state == State::Waiting {
            EARLIER
        } else {
            pick(random, &[EARLIER, NOW, LATER])
        },
        locked_until,
        attempts: random.u32(..3),
        crashes: random.u32(..6),
        flags,
        has_key: links.exclusive.is_some() && !has_let_go,
        has_tenant: job.tenant.is_some(),
        has_errors: random.bool(),
        is_schedulers: false,
        is_task: false,
        links: job.links,
        series: None,
        now: NOW,
        keeps_history: random.bool(),
    }
}

/// Runs a check on many rows, each with every event that can reach it.
fn for_all(check: impl Fn(&JobRow, Event<'_>, &Transition)) {
    let (random, second) = (&mut Rng::with_seed(7), Duration::from_secs(1));
    let (failure, replacement) =
        (Box::new(Failure::new(3, "no")), NewJob::from_json("a", "1").into_valid().unwrap());
    let outcomes = [
        RunOutcome::Finished(None),
        RunOutcome::Retry(failure.clone(), second),
        RunOutcome::Snoozed(Duration::ZERO),
        RunOutcome::Deferred(second),
        RunOutcome::Released { crashes: 1 },
        RunOutcome::Dead(failure),
    ];
    let ends = outcomes.map(|outcome| Write::End(outcome, None));
    let writes = [&ends[..], &[Write::Renew(second), Write::Start { crashes: 5 }]].concat();
    let actions = {
        use Action::*;
        [
            RunNow,
            Reschedule(LATER.to_utc()),
            SetPriority(1),
            SetAttempts(1),
            Cancel,
            Suspend,
            Resume,
            Revive,
            Delete,
        ]
    };
    let others = {
        use Event::*;
        [Replace(&replacement), KeyFreed, CameDue, Awaited, MembersFinished, Revoke, Prune]
    };
    for _ in 0..3000 {
        let row = some_row(random);
        let by_owner = writes.iter().map(Event::Write).filter(|_| row.locked_until.0 > 0);
        let doomed = (row.state == State::Joining).then_some(Event::Doomed("lost"));
        for event in by_owner.chain(actions.map(Event::Action)).chain(others).chain(doomed) {
            check(&row, event, &transition(&row, event));
        }
    }
}

/// The row's next state, or `None` if it is deleted.
fn next_state(row: &JobRow, next: &Transition) -> Option<State> {
    (!next.deletes_row).then(|| next.change.state.unwrap_or(row.state))
}

#[test]
fn a_job_with_the_cancel_flag_can_only_end_as_cancelled() {
    for_all(|row, event, next| {
        let keeps_flag = next.change.flags.unwrap_or(row.flags).contains(Flags::CANCELLED);
        let is_sound = match next_state(row, next) {
            None | Some(State::Cancelled) => next.effects.contains(&Effect::RememberLoss),
            Some(state) => state == row.state && keeps_flag,
        };
        assert!(!row.is_cancelled() || is_sound, "{row:?} {event:?} {next:?}");
    });
}

#[test]
fn a_refusal_changes_nothing_but_ends_a_job_that_is_cancelled_already() {
    for_all(|row, event, next| {
        let is_unchanged = next.change == Change::default() && next.effects.is_empty() && !next.deletes_row;
        let is_cancelled_again = row.is_cancelled() && matches!(event, Event::Action(Action::Cancel));
        assert!(next.refusal.is_none() || is_unchanged || is_cancelled_again, "{row:?} {event:?} {next:?}");
        assert!(!is_cancelled_again || next.refusal.is_some(), "two cancellations won: {row:?}");
    });
}

#[test]
fn only_the_owner_or_a_timely_replacement_ends_a_live_lock() {
    for_all(|row, event, next| {
        let ends_lock = next.deletes_row || next.change.lock == LockChange::End;
        let may_end = match event {
            Event::Write(write) => write.outcome().is_some(),
            Event::Replace(_) => {
                row.flags.contains(Flags::RECORDS_START) && !row.flags.contains(Flags::STARTED)
            }
            _ => false,
        };
        assert!(!(row.has_live_lock() && ends_lock) || may_end, "{row:?} {event:?} {next:?}");
    });
}

#[test]
fn a_key_is_taken_only_when_it_is_granted_and_never_freed_in_silence() {
    for_all(|row, event, next| {
        let has_key = (row.has_key || next.effects.contains(&Effect::RestoreKey)) && !next.change.clears_key;
        let holds_key =
            has_key && next_state(row, next).is_some_and(|state| State::HOLDS_KEY.contains(&state));
        let is_announced = next.effects.iter().any(|it| matches!(it, Effect::PassKeyOn | Effect::RecheckKey));
        assert!(
            row.holds_key() || !holds_key || matches!(event, Event::KeyFreed),
            "{row:?} {event:?} {next:?}"
        );
        assert!(!row.holds_key() || holds_key || is_announced, "{row:?} {event:?} {next:?}");
    });
}

#[test]
fn only_an_outcome_a_revival_or_a_replacement_lowers_the_count_of_crashes() {
    for_all(|row, event, next| {
        let may_reset = matches!(event, Event::Write(_) | Event::Action(Action::Revive) | Event::Replace(_));
        assert!(
            may_reset || next.change.crashes.is_none_or(|it| it > row.crashes),
            "{row:?} {event:?} {next:?}"
        );
    });
}

#[test]
fn a_follow_up_is_enqueued_at_the_first_death_alone() {
    for_all(|row, event, next| {
        let dies = row.state != State::Dead && next_state(row, next) == Some(State::Dead);
        let is_owed =
            row.is_linked(|links| links.follow_up.is_some()) && !row.flags.contains(Flags::FOLLOWED_UP);
        assert_eq!(next.effects.contains(&Effect::EnqueueFollowUp), dies && is_owed, "{row:?} {event:?}");
    });
}

#[test]
fn a_job_that_becomes_ready_through_another_wakes_the_acquisition_threads() {
    for_all(|row, event, next| {
        let is_released = next.refusal.is_none()
            && (matches!(event, Event::KeyFreed | Event::MembersFinished)
                || matches!((event, row.state), (Event::CameDue, State::TenantTimer)));
        assert_eq!(next.effects.contains(&Effect::Wake), is_released, "{row:?} {event:?}");
        let is_early =
            next.change.state.is_some_and(State::is_async) && next.change.due_at.unwrap_or(row.due_at) > NOW;
        assert!(!is_early, "{row:?} {event:?} {next:?}");
    });
}

#[test]
fn events_of_the_resolver_and_of_upkeep_fit_only_their_own_states() {
    for_all(|row, event, next| {
        let fits = match event {
            Event::KeyFreed => row.state == State::Waiting,
            Event::CameDue => matches!(row.state, State::TenantTimer | State::KeyTimer) && row.due_at <= NOW,
            Event::Awaited => !matches!(row.state, State::Dead | State::Finished | State::Cancelled),
            Event::MembersFinished => row.state == State::Joining,
            Event::Revoke => (1..=NOW.0).contains(&row.locked_until.0),
            Event::Prune => State::ENDED.contains(&row.state),
            _ => return,
        };
        assert_eq!(next.refusal.is_none(), fits, "{row:?} {event:?}");
    });
}

/// A task that is due, with its row.
fn task() -> (Series, JobRow) {
    let schedule = "R/1970-01-01T00:00:01Z/PT1H".parse().unwrap();
    let series = Series::declare("task".parse().unwrap(), schedule, Missed::All, true, EARLIER);
    let row = JobRow {
        state: State::Service,
        due_at: NOW,
        locked_until: DbTime(0),
        attempts: 0,
        flags: Flags::empty(),
        has_key: false,
        has_tenant: false,
        is_schedulers: true,
        is_task: true,
        links: None,
        series: Some(series.to_json()),
        ..some_row(&mut Rng::with_seed(0))
    };
    (series, row)
}

#[test]
fn an_extra_run_that_is_requested_during_a_firing_leaves_its_attempts() {
    let ((mut series, row), failure) = (task(), Failure::new(2, "no"));
    series.conclude(&series.plan(NOW, Duration::MAX), Some(Duration::ZERO), 2, Some(&failure), NOW);
    let snooze =
        Write::End(RunOutcome::Snoozed(Duration::ZERO), Some(series.plan(NOW, Duration::MAX).into()));
    series.request_extra_run(NOW);
    let next = transition(&JobRow { series: Some(series.to_json()), ..row }, Event::Write(&snooze));

    let mut series = Series::from_json(&next.change.series.unwrap()).unwrap();
    assert!(series.is_extra_next());
    series.conclude(&series.plan(NOW, Duration::MAX), None, 0, None, NOW);
    assert_eq!(series.failed_attempts(), 2);
}

#[test]
fn an_edit_moves_a_series_only_if_its_next_firing_has_changed() {
    let (series, row) = task();
    let postponed = JobRow { due_at: LATER, ..row.clone() };
    assert_eq!(transition(&postponed, Event::EditSeries(&series)).change, Change::default());
    assert_eq!(transition(&row, Event::Declare(&series)).change, Change::default());
    let brought_forward = Change { due_at: Some(NOW), ..Change::default() };
    assert_eq!(transition(&postponed, Event::Declare(&series)).change, brought_forward);

    let mut disabled = series.clone();
    disabled.override_enabled(false, NOW);
    let Change { lock, state, attempts, series: stored, .. } =
        transition(&row, Event::EditSeries(&disabled)).change;
    assert_eq!((lock, state, attempts), (LockChange::Keep, Some(State::Suspended), Some(0)));

    // A task's series decides whether it is suspended. A timer stays suspended through an edit.
    for (is_task, state) in [(true, Some(State::Service)), (false, None)] {
        let suspended = JobRow { state: State::Suspended, is_task, series: stored.clone(), ..row.clone() };
        assert_eq!(transition(&suspended, Event::EditSeries(&series)).change.state, state);
    }
}

#[test]
fn a_delay_does_not_enable_a_task_that_was_disabled_under_its_lock() {
    let row = JobRow { state: State::Suspended, locked_until: LATER, ..task().1 };
    let next = transition(&row, Event::Write(&Write::End(RunOutcome::Deferred(Duration::ZERO), None)));
    assert_eq!((next.change.lock, next.change.state), (LockChange::End, None));
}

#[test]
fn a_tenants_job_can_be_claimed_only_in_its_turn_and_a_key_sees_only_due_jobs() {
    for_all(|row, event, next| {
        let Some(state) = next.change.state else { return };
        let has_tenant = row.has_tenant && !matches!(event, Event::Replace(_));
        let is_due = next.change.due_at.unwrap_or(row.due_at) <= NOW;
        let is_sound = match state {
            State::Async | State::Timer => !has_tenant,
            State::TenantAsync | State::TenantTimer => has_tenant,
            State::Waiting => is_due,
            _ => true,
        };
        assert!(is_sound, "{row:?} {event:?} {next:?}");
        assert_eq!(next.effects.contains(&Effect::WakeResolver), State::PROMOTED.contains(&state));
    });
}

#[test]
fn ending_an_expired_lock_counts_as_a_crash_twice_at_most() {
    for (before, after) in [(0, Some(1)), (1, Some(2)), (2, None), (4, None)] {
        let row = JobRow { locked_until: EARLIER, crashes: before, ..task().1 };
        assert_eq!(transition(&row, Event::Revoke).change.crashes, after);
    }
}

#[test]
fn a_job_of_a_scheduler_is_retried_by_that_scheduler() {
    let row = JobRow { locked_until: LATER, series: None, is_task: false, ..task().1 };
    let retry = Write::End(RunOutcome::Retry(Failure::new(1, "no").into(), Duration::ZERO), None);
    assert_eq!(transition(&row, Event::Write(&retry)).change.state, Some(State::Service));
}

#[test]
fn a_timer_dies_with_its_last_firing_and_is_revived_as_a_plain_job() {
    let series = Series::start("R1/1970-01-01T00:00:01Z/PT1H".parse().unwrap(), Missed::All, EARLIER);
    let row = JobRow { locked_until: LATER, series: Some(series.to_json()), is_task: false, ..task().1 };
    let death = Write::End(
        RunOutcome::Dead(Failure::new(1, "no").into()),
        Some(series.plan(NOW, Duration::MAX).into()),
    );
    let Change { state, series, .. } = transition(&row, Event::Write(&death)).change;
    assert_eq!(state, Some(State::Dead));
    let dead = JobRow { state: State::Dead, locked_until: DbTime(0), series, ..row };
    assert!(transition(&dead, Event::Action(Action::Revive)).change.clears_series);
}

#[test]
fn only_a_firing_or_a_job_that_finishes_is_a_success() {
    let (series, _) = task();
    let finish = |at: Option<DbTime>| {
        Write::End(RunOutcome::Finished(None), at.map(|at| series.plan(at, Duration::MAX).into()))
    };
    let writes = [finish(None), finish(Some(NOW)), finish(Some(EARLIER)), Write::Start { crashes: 0 }];
    let expected = [(true, true), (true, false), (false, false), (false, false)];
    assert_eq!(writes.map(|write| (write.is_success(), write.is_plain_finish())), expected);
}

#[test]
fn a_new_job_wakes_the_thread_that_acts_on_it_first() {
    let job = || NewJob::from_json("a", "0");
    let jobs = [job(), job().after(Duration::from_secs(1)), job().exclusive("k")];
    let topics = jobs.map(|job| WakeTopic::of(&job.into_valid().unwrap()));
    assert_eq!(topics, [WakeTopic::Async, WakeTopic::Timer, WakeTopic::Recheck]);
}
