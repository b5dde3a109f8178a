//! A small shop whose orders go through a chain of jobs, run by three instances on one SQLite file.
//!
//! ```text
//! placed ─ reserve stock ─► awaiting payment ─ payment ─► paid ─┬─ book carrier (flaky) ─┬─ ship ─► shipped
//!                                  │                            └─ pack ─────────────────┘
//!                                  └─ payment deadline (a timer, which the payment cancels) ─► cancelled
//! ```
//!
//! Run it with `cargo run --example orders`. The instances share a process here, and would behave the same in three.

mod audit;
mod shop;
mod workflow;

use std::error::Error;
use std::time::Duration;

use fusee::{Engine, EngineBuilder, Settings};

const ORDERS: i32 = 200;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let url = format!("sqlite://{}", folder.path().join("shop.db").display());
    let open = |name: &str| {
        let settings = Settings::builder()
            .set("fusee.dataSource.url", &url)
            .set("fusee.instanceName", name)
            // SQLite cannot wake other instances, so they look for work more often than the default.
            .set("asyncJobExecutor.defaultAsyncJobAcquireWaitTimeInMillis", 20)
            .build()?;
        workflow::handlers().into_iter().fold(Engine::builder(&settings), EngineBuilder::handler).open()
    };
    let names = ["north", "east", "west"];
    let engines = names.into_iter().map(open).collect::<Result<Vec<_>, _>>()?;
    let client = engines[0].client().clone();
    client.transaction(|db| shop::create_tables(db).map_err(fusee::Error::from))?;

    println!("Placing {ORDERS} orders. One customer in ten never pays, and the carrier is often down.");
    for (order, engine) in (1..=ORDERS).zip(engines.iter().cycle()) {
        workflow::place_order(engine.client(), order)?;
    }
    loop {
        let jobs = client.status()?.jobs;
        if jobs.total() == jobs.dead {
            break;
        }
        std::thread::sleep(Duration::from_millis(100));
    }

    println!();
    for (name, engine) in names.into_iter().zip(engines) {
        println!("{name:>5} finished {} jobs", engine.stats().finished);
        engine.shutdown();
    }
    audit::check(&client, ORDERS)
}
