//! Arms and cancels a million timers in memory, beside tokio-util's `DelayQueue` with the same payloads and delays.

use std::time::{Duration, Instant};

use fusee::{Engine, Handler, Job, NewTimer, Schedule, Settings};
use serde::{Deserialize, Serialize};
use tokio_util::time::DelayQueue;

const TIMERS: usize = 1_000_000;
const ROUNDS: usize = 5;

#[derive(Serialize, Deserialize)]
struct Expire {
    n: usize,
}

impl Job for Expire {
    const TYPE: &str = "expire";
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let url = format!("sqlite://{}", folder.path().join("bench.db").display());
    let settings = Settings::builder().set("fusee.dataSource.url", url).build()?;
    let mut random = fastrand::Rng::with_seed(1);
    let delays: Vec<_> = (0..TIMERS).map(|_| Duration::from_millis(random.u64(600_000..3_600_000))).collect();
    let mut order: Vec<_> = (0..TIMERS).collect();
    random.shuffle(&mut order);
    let runtime = tokio::runtime::Runtime::new()?;
    let _inside = runtime.enter();

    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        let engine = Engine::builder(&settings).handler(Handler::blocking(|_: Expire, _| Ok(()))).open()?;
        let (timers, before) = (engine.client().local_timers(), resident_bytes());
        let (ids, arm) =
            timed(|n| timers.arm(NewTimer::new(&Expire { n }, Schedule::after(delays[n]))).unwrap());
        if round == 0 {
            let bytes = (resident_bytes() - before) / TIMERS - size_of_val(&ids[0]);
            println!("{bytes} bytes a timer, with its payload of about 12");
        }
        let (_, cancel) = timed(|n| assert!(timers.cancel(ids[order[n]]).unwrap()));

        let mut queue = DelayQueue::new();
        let (keys, insert) = timed(|n| queue.insert(Expire { n }, delays[n]));
        let (_, remove) = timed(|n| assert_eq!(queue.remove(&keys[order[n]]).into_inner().n, order[n]));
        rounds.push([arm, cancel, insert, remove]);
    }
    let [arm, cancel, insert, remove] = std::array::from_fn(|column| {
        rounds.sort_by_key(|round| round[column]);
        rounds[ROUNDS / 2][column]
    });
    println!("fusee:      {arm} ns to arm, {cancel} ns to cancel");
    println!("DelayQueue: {insert} ns to arm, {remove} ns to cancel");
    println!("ratio:      {:.2} for both", (arm + cancel) as f64 / (insert + remove) as f64);
    Ok(())
}

/// The results of a million calls, and the nanoseconds for each.
fn timed<T>(call: impl FnMut(usize) -> T) -> (Vec<T>, u128) {
    let began = Instant::now();
    ((0..TIMERS).map(call).collect(), began.elapsed().as_nanos() / TIMERS as u128)
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() * 1024
}
