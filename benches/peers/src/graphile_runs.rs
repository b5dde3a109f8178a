//! graphile_worker, with the fastest settings known for each workload.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use graphile_worker::tokio_postgres::TokioPostgresDatabase;
use graphile_worker::{
    IntoTaskHandlerResult, JobSpec, LocalQueueConfig, TaskHandler, WorkerContext, WorkerOptions,
};
use sqlx::PgPool;

use crate::{JOBS_PER_CALL, Probe, probe};

static RUNS: AtomicUsize = AtomicUsize::new(0);

impl TaskHandler for Probe {
    const IDENTIFIER: &'static str = "noop";

    async fn run(self, _: WorkerContext) -> impl IntoTaskHandlerResult {
        RUNS.fetch_add(1, Relaxed);
    }
}

/// With keys, the jobs are dealt over that many named queues, which run one job at a time.
pub async fn work_off(url: &str, jobs: usize, keys: Option<usize>) -> Result<f64> {
    let (queue_size, queues, batching_ms) = if keys.is_some() { (500, 1, 0) } else { (2500, 2, 20) };
    let mut options = WorkerOptions::default()
        .database(TokioPostgresDatabase::from_url(url, 20)?)
        .define_job::<Probe>()
        .concurrency(24)
        .local_queue(LocalQueueConfig::default().with_size(queue_size).with_queue_count(queues))
        .complete_job_batch_delay(Duration::from_millis(batching_ms))
        .listen_os_shutdown_signals(false);
    if keys.is_some() {
        options = options.poll_interval(Duration::from_millis(10));
    }
    let (worker, database) = (options.init().await?, PgPool::connect(url).await?);

    let spec =
        |n: usize| JobSpec { queue_name: keys.map(|keys| (n % keys).to_string()), ..JobSpec::default() };
    for first in (0..jobs).step_by(JOBS_PER_CALL) {
        let specs: Vec<_> = (first..jobs.min(first + JOBS_PER_CALL)).map(spec).collect();
        worker.create_utils().add_jobs(&Vec::from_iter((first..).map(probe).zip(&specs))).await?;
    }
    sqlx::raw_sql("ANALYZE").execute(&database).await?;

    RUNS.store(0, Relaxed);
    let began = Instant::now();
    let timed = async {
        let any_left =
            || sqlx::query("SELECT 1 FROM graphile_worker._private_jobs LIMIT 1").fetch_optional(&database);
        // The database is asked only at the end, so that asking adds no load.
        while RUNS.load(Relaxed) < jobs || any_left().await?.is_some() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        anyhow::Ok(began.elapsed().as_secs_f64())
    };
    let mut running = std::pin::pin!(worker.run());
    let seconds = tokio::select! {
        seconds = timed => seconds,
        ending = &mut running => bail!("the worker ended early: {ending:?}"),
    };
    worker.request_shutdown();
    running.await?;
    seconds
}
