//! Hundreds of races of each kind, each of which must have one winner and lose no wake-up.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_channel::{Receiver, Sender, unbounded};
use fusee::{Client, Error};

use super::*;
use crate::support::saga::Double;
use crate::support::size;

crate::tests! {
    all: [signal_against_timeout, cancellation_against_completion, signal_against_parking],
}

const RACERS: u32 = 8;

fn races() -> u32 {
    size(240, 1000)
}

/// Runs the races on several threads. In each, the workflow says when it is about to come to the critical moment, and
/// `rival` acts a short and varying time later. That time follows the winners, which keeps the races close on a machine
/// of any speed. `rival` says whether it won. This returns how often it did.
fn race<T: Serialize, F>(
    db: &Db,
    function: impl Fn(Workflow, Step<'static, ()>) -> F + Copy + Send + Sync + 'static,
    rival: impl Fn(&Client, JobId) -> bool + Sync,
) -> usize
where
    F: Future<Output = JobResult<T>> + Send + 'static,
{
    let channels: &'static [(Sender<()>, Receiver<()>)] =
        Vec::from_iter((0..RACERS).map(|_| unbounded())).leak();
    let engine = db.running(move |Flow(racer), flow| async move {
        let say_ready = flow.step("ready", move |_| async move { Ok(channels[racer as usize].0.send(())?) });
        function(flow, say_ready).await
    });
    let (client, wins) = (engine.client(), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for racer in 0..RACERS {
            let (rival, wins, mut random) = (&rival, &wins, fastrand::Rng::with_seed(racer.into()));
            scope.spawn(move || {
                let mut usual = Duration::from_millis(2);
                for _ in 0..races() / RACERS {
                    let id = client.enqueue(NewJob::new(Flow(racer)).keep_result()).unwrap();
                    channels[racer as usize].1.recv_timeout(PATIENCE).unwrap();
                    std::thread::sleep(usual.mul_f64(2.0 * random.f64()));
                    let has_won = rival(client, id);
                    wins.fetch_add(has_won.into(), Relaxed);
                    usual = usual.mul_f64(if has_won { 1.2 } else { 0.8 }).clamp(MOMENT / 100, MOMENT * 100);
                }
            });
        }
    });
    db.await_empty(&["jobs", "messages"]);
    wins.into_inner()
}

#[track_caller]
fn assert_both_sides_won(wins: usize) {
    assert!((1..races() as usize).contains(&wins), "one side won all races: {wins}");
}

/// A signal that loses must still be there for the next wait.
fn signal_against_timeout(db: &Db) {
    let function = async |flow: Workflow, ready: Step<'static, ()>| {
        ready.await?;
        let first = flow.signal_within::<u32>("answer", Duration::from_millis(5)).await?;
        Ok((first, flow.signal::<u32>("answer").await?))
    };
    assert_both_sides_won(race(db, function, |client, id| {
        assert!(client.signal(id, Signal::new("answer", 1)).unwrap());
        let _ = client.signal(id, Signal::new("answer", 2));
        match client.wait_for(id, PATIENCE).unwrap() {
            (Some(1), 2) => true,
            (None, 1) => false,
            answers => panic!("{answers:?}"),
        }
    }));
}

/// The caller's answer, the result and the compensation must all agree.
fn cancellation_against_completion(db: &Db) {
    let function = async |flow: Workflow, ready: Step<'static, ()>| {
        flow.compensate(flow.new_id("undo"));
        ready.await
    };
    assert_both_sides_won(race(db, function, |client, id| {
        let is_cancelled = client.jobs().cancel(id).unwrap();
        match client.wait_for::<()>(id, PATIENCE) {
            Err(Error::JobCancelled(_)) => assert!(is_cancelled),
            result => assert!(result.is_ok() && !is_cancelled, "{result:?}"),
        }
        let is_undone = |step: &fusee::StepInfo| step.name == "undo" && step.state == StepState::Done;
        assert_eq!(client.jobs().steps(id, None, 9).unwrap().iter().any(is_undone), is_cancelled);
        is_cancelled
    }));
}

/// Nothing but the signal wakes a workflow that waits without a time limit. A child's end races in the same way.
fn signal_against_parking(db: &Db) {
    let function = async |flow: Workflow, ready: Step<'static, ()>| {
        ready.await?;
        let answer = flow.signal("answer").await?;
        flow.run::<u32>("child", Double(answer)).await
    };
    assert_both_sides_won(race(db, function, |client, id| {
        let has_parked = client.jobs().get(id).unwrap().is_some_and(|job| job.state == JobState::Waiting);
        assert!(client.signal(id, Signal::new("answer", 4)).unwrap());
        assert_eq!(client.wait_for::<u32>(id, PATIENCE).unwrap(), 8);
        !has_parked
    }));
}
