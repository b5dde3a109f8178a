//! Workflows in the test kit: long waits, crashes, and random programs that must come through any crash unchanged.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fusee::{Action, Handler, Job, JobError, JobResult, NewJob, Signal, StepState, TestEngine, Workflow};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{DAY, Expire, Order};

/// How often the code of each step has run.
type Runs = Arc<Mutex<BTreeMap<String, u32>>>;

async fn count(runs: Runs, name: String) -> JobResult {
    *runs.lock().entry(name).or_default() += 1;
    Ok(())
}

#[test]
fn a_workflow_of_thirty_days_can_be_crashed_at_any_step() {
    let crash_before: fn(&mut TestEngine, &str) = TestEngine::crash_before;
    for (crash, runs_of_crashed) in [(crash_before, 2), (TestEngine::crash_after, 1)] {
        for crashed in ["welcome", "remind", "close"] {
            let runs = Runs::default();
            let counted = runs.clone();
            let trial = move |_: Order, flow: Workflow| {
                let runs = counted.clone();
                async move {
                    for (name, days) in [("welcome", 0), ("remind", 23), ("close", 7)] {
                        flow.sleep("wait", days * DAY).await?;
                        flow.step(name, |_| count(runs.clone(), name.to_owned())).await?;
                    }
                    flow.now("end").await
                }
            };
            let mut test = TestEngine::new(|engine| engine.handler(Handler::workflow(trial)));
            let (began, id) =
                (test.now(), test.client().enqueue(NewJob::new(Order(1)).keep_result()).unwrap());
            crash(&mut test, crashed);
            test.advance(30 * DAY);

            let ended: chrono::DateTime<chrono::Utc> = test.client().wait_for(id, Duration::ZERO).unwrap();
            assert_eq!(ended, began + 30 * DAY);
            let runs = runs.lock();
            assert_eq!((runs[crashed], runs.values().sum::<u32>()), (runs_of_crashed, runs_of_crashed + 2));
        }
    }
}

#[test]
fn waits_and_deadlines_can_be_given_as_times() {
    let began = Arc::new(std::sync::OnceLock::<chrono::DateTime<chrono::Utc>>::new());
    let shared = began.clone();
    let timed = move |Order(n): Order, flow: Workflow| {
        let began = *shared.get().unwrap();
        async move {
            flow.deadline_at(began + 5 * DAY);
            flow.sleep_until("sleep", began + DAY).await?;
            let woke = flow.now("woke").await?;
            let answer = flow.signal_until::<bool>("answer", began + n * DAY).await?;
            Ok((woke, answer, flow.now("end").await?))
        }
    };
    let mut test = TestEngine::new(|engine| engine.handler(Handler::workflow(timed)));
    let began = *began.get_or_init(|| test.now());
    let [silent, answered, late] =
        [3, 4, 9].map(|days| test.client().enqueue(NewJob::new(Order(days)).keep_result()).unwrap());
    test.advance(2 * DAY);
    test.client().signal(answered, Signal::new("answer", true)).unwrap();
    test.advance(4 * DAY);
    let value = |test: &TestEngine, id| test.client().wait_for::<(_, Option<bool>, _)>(id, Duration::ZERO);
    assert_eq!(value(&test, silent).unwrap(), (began + DAY, None, began + 3 * DAY));
    assert_eq!(value(&test, answered).unwrap(), (began + DAY, Some(true), began + 2 * DAY));
    assert!(value(&test, late).unwrap_err().to_string().contains("deadline"));
    test.client().jobs().apply(late, Action::Revive).unwrap();
    test.advance(Duration::ZERO);
    assert!(value(&test, late).unwrap_err().to_string().contains("deadline"));
}

/// A workflow's code as data. Each number is unique in its program, and names a step.
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Program {
    Step(u32),
    /// A step that has a compensation.
    Booking(u32),
    Failure(u32),
    Sleep(u32),
    Signal(u32),
    Child(u32),
    Sequence(Vec<Program>),
    All(Vec<Program>),
    /// A branch against a sleep.
    Race(Box<Program>, u32),
    Catch(Box<Program>),
}

impl Job for Program {
    const TYPE: &str = "program";
}

impl Program {
    fn random(random: &mut fastrand::Rng, last: &mut u32, depth: u32) -> Self {
        *last += 1;
        let (n, kind) = (*last, if depth == 0 { random.u32(0..9) } else { random.u32(7..17) });
        let mut inner = || Self::random(random, last, depth - 1);
        match kind {
            0 | 1 => Self::Step(n),
            2 | 3 => Self::Booking(n),
            4 if n % 3 == 0 => Self::Failure(n),
            4 | 5 => Self::Sleep(n),
            6 | 7 => Self::Signal(n),
            8 => Self::Child(n),
            9..12 => Self::Sequence(vec![inner(), inner(), inner()]),
            12..14 => Self::All(vec![inner(), inner()]),
            14 | 15 => Self::Race(Box::new(inner()), n),
            _ => Self::Catch(Box::new(inner())),
        }
    }

    /// Gives a text that shows each value and the winner of each race.
    fn run<'a>(&'a self, flow: &'a Workflow, runs: &'a Runs) -> BoxFuture<'a, JobResult<String>> {
        let step = |name: String| {
            let (runs, counted) = (runs.clone(), name.clone());
            flow.step(&name, move |_| count(runs.clone(), counted.clone()))
        };
        // No two sums of these lengths are equal, so no race ends in a tie that a crash could decide differently.
        let length = |n: u32| {
            Duration::from_secs(3600 * u64::from(1 + n % 5)) + Duration::from_millis(u64::from(n * n))
        };
        async move {
            match self {
                Self::Step(n) => step(n.to_string()).await.map(|()| format!("step {n}")),
                Self::Booking(n) => {
                    step(n.to_string()).await?;
                    flow.compensate(step(format!("undo {n}")));
                    Ok(format!("booking {n}"))
                }
                Self::Failure(n) => {
                    flow.step(&n.to_string(), |_| async move { Err(JobError::give_up(n)) }).await
                }
                Self::Sleep(n) => flow.sleep(&n.to_string(), length(*n)).await.map(|()| format!("slept {n}")),
                Self::Signal(n) => {
                    Ok(format!("signal {:?}", flow.signal_within::<u32>(&n.to_string(), length(*n)).await?))
                }
                Self::Child(n) => flow.run(&n.to_string(), NewJob::new(Expire(*n)).after(length(*n))).await,
                Self::Sequence(parts) => {
                    let mut texts = Vec::new();
                    for part in parts {
                        texts.push(part.run(flow, runs).await?);
                    }
                    Ok(format!("{texts:?}"))
                }
                Self::All(parts) => {
                    Ok(flow.all(parts.iter().map(|part| part.run(flow, runs))).await?.join(" & "))
                }
                Self::Race(part, n) => flow.race(part.run(flow, runs), Self::Sleep(*n).run(flow, runs)).await,
                Self::Catch(part) => Ok(part.run(flow, runs).await.unwrap_or_else(|error| error.to_string())),
            }
        }
        .boxed()
    }
}

/// Runs a program to its end, and returns its result, the state of each step, and how often each step's code ran.
fn play(
    program: &Program,
    last: u32,
    crash: impl Fn(&mut TestEngine),
) -> (String, BTreeMap<String, StepState>, BTreeMap<String, u32>) {
    let runs = Runs::default();
    let counted = runs.clone();
    let workflow = Handler::workflow(move |program: Program, flow| {
        let runs = counted.clone();
        async move { program.run(&flow, &runs).await }
    });
    let child = Handler::blocking_with_result(|Expire(n), _| Ok(format!("child {n}")));
    let settings = fusee::Settings::builder().file("/dev/null").set("fusee.results.keep", "P999D");
    let start = "2040-01-01T00:00:00Z".parse().unwrap();
    let mut test = TestEngine::starting_at(start, settings, |engine| engine.handler(workflow).handler(child));
    let id = test.client().enqueue(NewJob::new(program).keep_result()).unwrap();
    for n in (2..=last).step_by(2) {
        test.client().signal(id, Signal::new(n.to_string(), n)).unwrap();
    }
    crash(&mut test);
    test.advance(30 * DAY);

    let result = match test.client().wait_for(id, Duration::ZERO) {
        Ok(text) => text,
        Err(error @ fusee::Error::JobFailed { .. }) => error.to_string().replace(&id.to_string(), ""),
        Err(error) => panic!("{error} in {program:?}"),
    };
    let steps = test.client().jobs().steps(id, None, 1000).unwrap();
    (result, steps.into_iter().map(|step| (step.name, step.state)).collect(), runs.lock().clone())
}

#[test]
fn a_random_program_ends_the_same_wherever_it_crashes() {
    let programs = std::env::var("FUSEE_PROGRAMS").map_or(40, |count| count.parse().unwrap());
    for seed in 0..programs {
        let (mut random, mut last) = (fastrand::Rng::with_seed(seed), 0);
        let program = Program::random(&mut random, &mut last, 3);
        let (result, steps, runs) = play(&program, last, |_| ());
        assert!(runs.values().all(|&runs| runs == 1), "seed {seed}: {runs:?}");

        let crashes = |test: &mut TestEngine| {
            let mut random = random.clone();
            for name in steps.keys() {
                match random.u32(0..3) {
                    0 => test.crash_before(name),
                    1 => test.crash_after(name),
                    _ => {}
                }
            }
        };
        let (crashed_result, crashed_steps, crashed_runs) = play(&program, last, crashes);
        assert_eq!((crashed_result, crashed_steps), (result, steps), "seed {seed}: {program:?}");
        assert!(crashed_runs.keys().eq(runs.keys()), "seed {seed}: {crashed_runs:?} against {runs:?}");
    }
}
