//! An axum service that embeds the engine, shares its diesel pool with it, and nests the dashboard.
//!
//! ```sh
//! cargo run --example service
//! curl -d 'ada@example.com' http://127.0.0.1:3000/sign-ups
//! ```
//!
//! The dashboard is at <http://127.0.0.1:3000/admin/jobs>. Ctrl-C or SIGTERM shuts it all down in order.

use std::error::Error;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use diesel::connection::SimpleConnection;
use diesel::prelude::*;
use diesel::r2d2::{self, ConnectionManager, CustomizeConnection};
use fusee::{Access, Client, Context, Dashboard, Engine, Handler, Job, JobResult, NewJob, Settings};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use self::schema::members;

type Pool = r2d2::Pool<ConnectionManager<SqliteConnection>>;
type Failure = Box<dyn Error + Send + Sync>;

mod schema {
    diesel::table! {
        members (email) {
            email -> Text,
            has_lapsed -> Bool,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Welcome {
    email: String,
}

impl Job for Welcome {
    const TYPE: &str = "welcome";
}

#[derive(Serialize, Deserialize)]
struct EndTrial {
    email: String,
}

impl Job for EndTrial {
    const TYPE: &str = "end-trial";
}

async fn welcome(job: Welcome, _: Context) -> JobResult {
    println!("Welcome, {}", job.email.escape_debug());
    Ok(())
}

fn end_trial(job: EndTrial, connection: &mut SqliteConnection, _: &Context) -> JobResult {
    diesel::update(members::table.find(job.email)).set(members::has_lapsed.eq(true)).execute(connection)?;
    Ok(())
}

/// The member and both jobs commit together, or not at all.
fn store_member(pool: &Pool, jobs: &Client, email: String) -> Result<(), Failure> {
    pool.get()?.immediate_transaction(|connection| {
        diesel::insert_into(members::table).values(members::email.eq(&email)).execute(connection)?;
        let trial = NewJob::new(&EndTrial { email: email.clone() }).after(Duration::from_secs(30 * 86_400));
        let both = [NewJob::new(&Welcome { email: email.clone() }), trial];
        jobs.within(connection).enqueue_many(both.map(|job| job.business_key(email.clone())))?;
        Ok(())
    })
}

async fn sign_up(State((pool, jobs)): State<(Pool, Client)>, email: String) -> (StatusCode, String) {
    let stored = tokio::task::spawn_blocking(move || store_member(&pool, &jobs, email)).await;
    match stored.unwrap_or_else(|panic| Err(panic.into())) {
        Ok(()) => (StatusCode::CREATED, "signed up\n".to_owned()),
        Err(error) => (StatusCode::UNPROCESSABLE_ENTITY, format!("{error}\n")),
    }
}

#[derive(Debug)]
struct Pragmas;

impl CustomizeConnection<SqliteConnection, r2d2::Error> for Pragmas {
    fn on_acquire(&self, connection: &mut SqliteConnection) -> Result<(), r2d2::Error> {
        connection.batch_execute("PRAGMA busy_timeout = 30000").map_err(r2d2::Error::QueryError)
    }
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let pool = Pool::builder()
        .connection_customizer(Box::new(Pragmas))
        .build(ConnectionManager::new("service.db"))?;
    pool.get()?.batch_execute(
        "PRAGMA journal_mode = WAL;
         CREATE TABLE IF NOT EXISTS members (email TEXT PRIMARY KEY, has_lapsed BOOLEAN NOT NULL DEFAULT FALSE)",
    )?;
    let engine = Engine::builder(&Settings::load()?)
        .pool(pool.clone())
        .handler(Handler::asynchronous(welcome))
        .handler(Handler::transactional(end_trial))
        .open_async()
        .await?;

    // The dashboard is unprotected because this example listens only on loopback. A real service would use
    // `Access::check` with its own sign-in.
    let dashboard = Dashboard::new(engine.client().clone(), Access::unchecked());
    let routes = Router::new()
        .route("/sign-ups", post(sign_up))
        .with_state((pool, engine.client().clone()))
        .nest_service("/admin/jobs", dashboard.into_router());

    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let port = std::env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    let signalled = async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    axum::serve(listener, routes).with_graceful_shutdown(signalled).await?;

    // The requests have ended, so nothing enqueues any more. Running jobs get `fusee.shutdownWait` to finish.
    let report = engine.shutdown_async().await;
    println!("Shut down {}", if report.is_clean() { "cleanly" } else { "with jobs left" });
    Ok(())
}
