//! Polls a workflow's code under one lock, and does the I/O that its history asks for.
//!
//! It makes one call of the database at a time, so checkpoints commit in order, and mail is never read while some of it
//! is being consumed.

use std::collections::HashMap;
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::task::coop;

use super::call::{Shared, as_code_of};
use super::history::{Exit, Stop};
use crate::executor::{WorkflowRun, catch_panic};
use crate::job::JobResult;
use crate::model::{Checkpoint, Entry, Mail, RunOutcome};
use crate::time::DbTime;

/// A workflow's function, or its compensations.
pub(super) type Code = BoxFuture<'static, JobResult<Arc<str>>>;

pub(super) struct Driver {
    pub run: WorkflowRun,
    shared: Arc<Shared>,
    waker: Waker,
    call: Option<BoxFuture<'static, Answer>>,
    notice: Option<BoxFuture<'static, ()>>,
    /// Whether a notice has come since the mail was last asked for.
    has_notice: bool,
    has_just_read: bool,
    /// When the database's clock was last read.
    heard_at: Instant,
    /// Whether a checkpoint has not been written. No later one may be, or the history would have a hole.
    is_cut_off: bool,
}

enum Answer {
    Saved(Arc<Checkpoint>, bool),
    /// `None` if the workflow had to stop first.
    News(Option<(DbTime, HashMap<Arc<str>, Mail>)>),
}

/// How far [`Driver::advance`] has come.
pub(super) enum Progress {
    Returned(JobResult<Arc<str>>),
    /// Everything is saved, no step is running that can still end, and the code cannot go on under this lock.
    Idle,
    /// The code must be dropped at once.
    Aborted(RunOutcome),
}

impl Driver {
    pub fn new(run: WorkflowRun, shared: &Arc<Shared>) -> Self {
        let (shared, waker) = (shared.clone(), shared.wakeup.clone().into());
        Self {
            run,
            shared,
            waker,
            call: None,
            notice: None,
            has_notice: false,
            has_just_read: false,
            heard_at: Instant::now(),
            is_cut_off: false,
        }
    }

    /// Goes on until the code returns or can do no more. Without code, it finishes what is under way.
    pub async fn advance(&mut self, mut code: Option<&mut Code>) -> Progress {
        self.shared.wakeup.is_woken.store(true, SeqCst);
        loop {
            // tokio makes some futures wait when a task has used up its budget, which would look like code at rest.
            while !coop::has_budget_remaining() {
                tokio::task::yield_now().await;
            }
            if let Some(outcome) = self.reason_to_abort() {
                return Progress::Aborted(outcome);
            }
            let is_woken = self.shared.wakeup.is_woken.swap(false, SeqCst);
            if let Some(code) = code.as_mut().filter(|_| is_woken) {
                if let Poll::Ready(result) = self.poll(code) {
                    return self.reason_to_abort().map_or(Progress::Returned(result), Progress::Aborted);
                }
                coop::consume_budget().await;
            } else if !self.take_step(code.is_some()) && !self.wait().await {
                return Progress::Idle;
            }
        }
    }

    /// Waits for the steps on the pool, and saves what is left. The lock must stay until then.
    pub async fn wind_down(&mut self) {
        loop {
            self.shared.wakeup.is_woken.store(false, SeqCst);
            // A step that ends after this look wakes the loop. One that has ended before it is saved next.
            let is_running = self.shared.history.lock().running > 0;
            self.save();
            if self.call.is_none() && !is_running {
                return;
            }
            poll_fn(|context| self.poll_events(context)).await;
        }
    }

    fn reason_to_abort(&self) -> Option<RunOutcome> {
        let mut history = self.shared.history.lock();
        if self.run.lease().flags.cancelled.load(SeqCst) {
            history.stop(Stop::Cancelled);
        }
        match &history.exit {
            Some(Exit::Halt(cause)) => Some(self.run.halted(cause)),
            Some(Exit::Abort(outcome)) => Some(outcome.clone()),
            _ => None,
        }
    }

    fn poll(&self, code: &mut Code) -> Poll<JobResult<Arc<str>>> {
        let context = &mut Context::from_waker(&self.waker);
        catch_panic(|| Ok(as_code_of(Some(&self.shared), || code.as_mut().poll(context)))).unwrap_or_else(
            |panic| {
                self.shared.halt(panic.to_string());
                Poll::Pending
            },
        )
    }

    /// Does the next thing for code that is at rest, and says whether there was any.
    fn take_step(&mut self, has_code: bool) -> bool {
        let mut history = self.shared.history.lock();
        if has_code {
            history.withdraw_dropped();
        }
        if history.deliver() {
            return true;
        }
        if history.stop.is_some() {
            history.abandon_children();
        }
        if !self.run.may_go_on() {
            history.exit.get_or_insert_with(|| Exit::With(self.run.lease().release()));
        }
        if history.exit.is_some() {
            return false;
        }
        let is_due = |time: Duration| !time.is_zero() && self.heard_at.elapsed() >= time;
        if history.time_to_first_timer().is_some_and(is_due) {
            history.forget_news();
        }
        if history.end_waits() | (has_code && history.start_steps()) {
            return true;
        }
        // Notices can come faster than the mail is read. So what has been read is used first, and saved before the next
        // read. Mail that is being read may be from before a notice, which therefore stands until that has come.
        if self.call.is_some() || self.has_just_read && history.has_unsaved() {
            return false;
        }
        if std::mem::take(&mut self.has_notice) | self.run.take_notice() {
            history.forget_news();
        }
        if let Some(names) = history.take_request_for_news() {
            let id = self.shared.id;
            let read = self.run.clone().read(move |store| store.mail(id, names.clone()));
            self.call = Some(read.map(Answer::News).boxed());
        }
        false
    }

    fn save(&mut self) {
        if self.call.is_some() || self.is_cut_off {
            return;
        }
        let Some(checkpoint) = self.shared.history.lock().take_checkpoint() else { return };
        if crashes_at(&self.shared, checkpoint.records.iter().map(|record| &record.entry), false) {
            return self.cut_off(self.run.crashed());
        }
        let checkpoint = Arc::new(self.run.with_progress(checkpoint));
        self.call = Some(
            self.run.save(checkpoint.clone()).map(|is_written| Answer::Saved(checkpoint, is_written)).boxed(),
        );
    }

    fn cut_off(&mut self, outcome: RunOutcome) {
        self.shared.history.lock().exit = Some(Exit::Abort(outcome));
        self.is_cut_off = true;
    }

    /// Saves what there is, and waits for something to happen. False if nothing can.
    async fn wait(&mut self) -> bool {
        let (is_running, timer) = {
            let history = self.shared.history.lock();
            let timer =
                history.time_to_first_timer().filter(|time| !time.is_zero() && history.exit.is_none());
            let must_stop = history.stop.is_some() || history.exit.is_some();
            (history.running > if must_stop { *self.shared.wakeup.unpolled.lock() } else { 0 }, timer)
        };
        self.save();
        if self.call.is_none() && !is_running {
            return self.is_cut_off || self.shared.wakeup.is_woken.load(SeqCst);
        }
        // With no step running, nothing can happen before the answer, and notices are looked for after it.
        if !is_running {
            poll_fn(|context| self.poll_events(context)).await;
            return true;
        }
        let attempt = self.run.attempt.clone();
        let mut notice = self.notice.take().unwrap_or_else(|| WorkflowRun::notice(attempt.clone()).boxed());
        let timer = timer.map(|time| self.heard_at + time);
        let timer = async {
            match timer {
                Some(time) => _ = attempt.stop_signal.timeout_at(time, pending::<()>()).await,
                None => pending().await,
            }
        };
        let has_notice = tokio::select! {
            biased;
            () = &mut notice => true,
            () = poll_fn(|context| self.poll_events(context)) => false,
            () = timer => false,
        };
        match has_notice {
            true if attempt.interruption().is_some() => {
                self.shared.history.lock().exit = Some(Exit::Abort(self.run.interrupted()));
            }
            true => self.has_notice |= self.run.take_notice(),
            false => self.notice = Some(notice),
        }
        true
    }

    /// Ready when the code is woken or the database has answered.
    fn poll_events(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.shared.wakeup.driver.register(context.waker());
        if let Some(Poll::Ready(answer)) = self.call.as_mut().map(|call| call.as_mut().poll(context)) {
            self.call = None;
            self.take_answer(answer);
            return Poll::Ready(());
        }
        if self.shared.wakeup.is_woken.load(SeqCst) { Poll::Ready(()) } else { Poll::Pending }
    }

    fn take_answer(&mut self, answer: Answer) {
        self.has_just_read = matches!(answer, Answer::News(_));
        match answer {
            Answer::Saved(_, false) => self.cut_off(self.run.interrupted()),
            Answer::Saved(checkpoint, true) => {
                self.shared.history.lock().saved(&checkpoint);
                if checkpoint.resets_crashes {
                    self.run.note_progress();
                }
                if crashes_at(&self.shared, checkpoint.records.iter().map(|record| &record.entry), true) {
                    self.cut_off(self.run.crashed());
                }
            }
            Answer::News(Some((now, mail))) => {
                self.heard_at = Instant::now();
                self.shared.history.lock().hear(now, mail);
            }
            Answer::News(None) => {
                self.shared.history.lock().exit.get_or_insert(Exit::With(self.run.lease().release()));
            }
        }
    }
}

/// Asks the hooks whether a test wants a crash before or after the commit of these entries.
#[cfg(feature = "test-kit")]
pub(super) fn crashes_at<'a>(
    shared: &Shared,
    entries: impl Iterator<Item = &'a Entry>,
    is_committed: bool,
) -> bool {
    let hooks = shared.client.hooks();
    !hooks.is_empty() && {
        let ended = entries.filter(|entry| entry.stage != crate::model::Stage::Open);
        let point = crate::engine::CrashPoint {
            id: shared.id,
            steps: ended.map(|entry| &*entry.key.name).collect(),
            is_committed,
        };
        hooks.iter().any(|hook| hook.crashes_at(&point))
    }
}

#[cfg(not(feature = "test-kit"))]
pub(super) fn crashes_at<'a>(_: &Shared, _: impl Iterator<Item = &'a Entry>, _: bool) -> bool {
    false
}
