//! The transactions of `enqueue-sqlx`.

use anyhow::{Context, bail, ensure};
use fusee::{DatabaseKind, NewJob};
use futures_util::future::try_join_all;
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, SqlSafeStr};

use super::timed::SINGLE_CALLERS;
use crate::load_test::options::Bench;

/// Each transaction enqueues its job, or without one inserts a row of its own.
pub async fn insert_in_transactions(
    bench: &Bench<'_>,
    job: &(dyn Fn(u64) -> Option<NewJob> + Sync),
) -> anyhow::Result<()> {
    let settings = bench.sources.load()?;
    let url = settings.in_force().iter().find(|it| it.key == "fusee.dataSource.url").context("no URL")?;
    ensure!(!url.value.contains("***"), "enqueue-sqlx cannot pass a password on; use a URL without one");
    macro_rules! run {
        ($database:ty, $placeholder:literal) => {{
            let options = PoolOptions::<$database>::new().max_connections(SINGLE_CALLERS as u32);
            let pool = &options.test_before_acquire(false).connect(&url.value).await?;
            let insert =
                &AssertSqlSafe(format!("INSERT INTO {}orders VALUES ({})", bench.prefix, $placeholder))
                    .into_sql_str();
            let call = async |caller| {
                let mut connection = pool.acquire().await?;
                for n in (caller..bench.jobs).step_by(SINGLE_CALLERS as usize) {
                    bench.check_interrupt()?;
                    let mut transaction = sqlx::Connection::begin(&mut *connection).await?;
                    match job(n) {
                        Some(job) => _ = bench.client.within_async(&mut transaction).enqueue(job).await?,
                        None => {
                            _ = sqlx::query(insert.clone()).bind(n as i64).execute(&mut *transaction).await?
                        }
                    }
                    transaction.commit().await?;
                }
                anyhow::Ok(())
            };
            try_join_all((0..SINGLE_CALLERS).map(call)).await.map(drop)
        }};
    }
    match bench.client.database_kind() {
        #[cfg(feature = "sqlite")]
        DatabaseKind::Sqlite => run!(sqlx::Sqlite, "?"),
        #[cfg(feature = "postgres")]
        DatabaseKind::Postgres => run!(sqlx::Postgres, "$1"),
        #[cfg(feature = "mysql")]
        DatabaseKind::Mysql | DatabaseKind::Mariadb => run!(sqlx::MySql, "?"),
        #[allow(unreachable_patterns)]
        kind => bail!("this build has no sqlx driver for {kind}"),
    }
}
