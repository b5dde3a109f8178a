//! An axum service on sqlx. Each request stores an order and starts its workflow in one transaction, and answers with the
//! workflow's result.
//!
//! ```sh
//! cargo run --example checkout --features sqlx
//! curl -H 'content-type: application/json' -d '{"item": "lamp"}' http://127.0.0.1:3000/orders
//! ```

use std::error::Error;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use fusee::{Client, Context, Engine, Handler, Job, JobError, JobResult, NewJob, Settings, Workflow};
use serde::{Deserialize, Serialize};
use sqlx::SqlitePool;

/// The engine and the application must be on the same database.
const DATABASE: &str = "sqlite://checkout.db";
const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS stock (item TEXT PRIMARY KEY, count INTEGER NOT NULL);
    INSERT OR IGNORE INTO stock VALUES ('lamp', 2)";

type Failure = Box<dyn Error + Send + Sync>;

#[derive(Serialize, Deserialize)]
struct Order {
    item: String,
}

impl Job for Order {
    const TYPE: &str = "order";
}

#[derive(Serialize, Deserialize)]
struct Receipt {
    left_in_stock: i64,
    parcel: String,
}

/// The order and its workflow commit together, or neither does.
async fn place(pool: &SqlitePool, client: &Client, order: Order) -> Result<Receipt, Failure> {
    let mut transaction = pool.begin().await?;
    sqlx::query("INSERT INTO orders (item) VALUES (?)").bind(&order.item).execute(&mut *transaction).await?;
    let id = client.within_async(&mut transaction).enqueue(NewJob::new(order).keep_result()).await?;
    transaction.commit().await?;
    Ok(client.wait_for_async(id, Duration::from_secs(10)).await?)
}

async fn fulfil(pool: SqlitePool, order: Order, flow: Workflow) -> JobResult<Receipt> {
    let left_in_stock = flow.step("reserve", |context| reserve(&pool, &order.item, context)).await?;
    Ok(Receipt { left_in_stock, parcel: flow.new_id("parcel").await?.to_string() })
}

/// The step is recorded in the transaction that lowers the stock, so that happens exactly once.
async fn reserve(pool: &SqlitePool, item: &str, context: Context) -> JobResult<i64> {
    let mut transaction = pool.begin().await?;
    let take = "UPDATE stock SET count = count - 1 WHERE item = ? AND count > 0 RETURNING count";
    let left: Option<i64> = sqlx::query_scalar(take).bind(item).fetch_optional(&mut *transaction).await?;
    let left = left.ok_or_else(|| JobError::give_up("it is sold out"))?;
    context.complete_in(&mut transaction, left).await?;
    transaction.commit().await?;
    Ok(left)
}

async fn post_order(
    State((pool, client)): State<(SqlitePool, Client)>,
    Json(order): Json<Order>,
) -> Result<Json<Receipt>, (StatusCode, String)> {
    place(&pool, &client, order).await.map(Json).map_err(|error| {
        let status = match error.downcast_ref() {
            Some(fusee::Error::JobFailed { .. }) => StatusCode::CONFLICT,
            // The workflow goes on. A real service would say where to ask for its result.
            Some(fusee::Error::JobUnfinished(_)) => StatusCode::ACCEPTED,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, error.to_string())
    })
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let settings = Settings::builder().set("fusee.dataSource.url", DATABASE).build()?;
    let pool = SqlitePool::connect_lazy(DATABASE)?;
    let for_workflows = pool.clone();
    let handler = Handler::workflow(move |order, flow| fulfil(for_workflows.clone(), order, flow));
    let engine = Engine::builder(&settings).handler(handler).open_async().await?;
    sqlx::raw_sql(TABLES).execute(&pool).await?;

    let routes = Router::new().route("/orders", post(post_order)).with_state((pool, engine.client().clone()));
    let port = std::env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    axum::serve(listener, routes).with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await }).await?;
    engine.shutdown_async().await;
    Ok(())
}
