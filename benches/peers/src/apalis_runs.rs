//! apalis-postgres, as a producer with no worker running.

use std::time::Instant;

use anyhow::Result;
use apalis::prelude::*;
use apalis_postgres::{PgPool, PostgresStorage};

use crate::{JOBS_PER_CALL, Probe, probe};

const CALLERS: usize = 8;

async fn storage(url: &str) -> Result<PostgresStorage<Probe>> {
    let pool = PgPool::connect(url).await?;
    PostgresStorage::setup(&pool).await?;
    Ok(PostgresStorage::new(&pool))
}

pub async fn enqueue_in_bulk(url: &str, jobs: usize) -> Result<f64> {
    let mut storage = storage(url).await?;
    let began = Instant::now();
    for first in (0..jobs).step_by(JOBS_PER_CALL) {
        let tasks = (first..jobs.min(first + JOBS_PER_CALL)).map(|n| TaskBuilder::new(probe(n)).build());
        storage.push_all(futures::stream::iter(tasks)).await?;
    }
    Ok(began.elapsed().as_secs_f64())
}

pub async fn enqueue_singly(url: &str, jobs: usize) -> Result<f64> {
    let storage = storage(url).await?;
    let (began, mut callers) = (Instant::now(), tokio::task::JoinSet::new());
    for caller in 0..CALLERS {
        let mut storage = storage.clone();
        callers.spawn(async move {
            for n in (caller..jobs).step_by(CALLERS) {
                storage.push(probe(n)).await?;
            }
            anyhow::Ok(())
        });
    }
    callers.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(began.elapsed().as_secs_f64())
}
