//! Books three trips as sagas. Each reserves a flight and a hotel, and then waits for a manager's approval.
//!
//! The manager approves one trip, rejects one and never answers about the third, so the last two are undone. The engine is
//! replaced while the third waits, as in a deploy. Run it with `cargo run --example saga`.

use std::error::Error;
use std::time::Duration;

use fusee::{Engine, Handler, Job, JobError, JobResult, NewJob, Recipient, Settings, Signal, Workflow};
use serde::{Deserialize, Serialize};

const TIME_TO_DECIDE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Trip {
    city: String,
}

impl Job for Trip {
    const TYPE: &str = "trip";
}

#[derive(Serialize, Deserialize)]
enum Decision {
    Approved,
    Rejected { reason: String },
}

async fn book_trip(trip: Trip, flow: Workflow) -> JobResult<Vec<String>> {
    let bookings = flow.all(["flight", "hotel"].map(|item| reserve(&flow, item, &trip.city))).await?;
    flow.step("ask the manager", |_| tell(format!("manager: may we book {bookings:?}?"))).await?;

    match flow.signal_within("decision", TIME_TO_DECIDE).await? {
        Some(Decision::Approved) => Ok(bookings),
        Some(Decision::Rejected { reason }) => Err(JobError::give_up(reason)),
        None => Err(JobError::give_up("the manager did not answer in time")),
    }
}

/// Reserves one item, and registers the step that releases it if the trip falls through.
async fn reserve(flow: &Workflow, item: &str, city: &str) -> JobResult<String> {
    let booking = format!("{item} for {city}");
    flow.step(&format!("reserve {item}"), |_| tell(format!("agency: reserve the {booking}"))).await?;
    let request = format!("agency: release the {booking}");
    flow.compensate(flow.step(&format!("release {item}"), move |_| tell(request.clone())));
    Ok(booking)
}

/// Stands in for a call to another system.
async fn tell(message: String) -> JobResult {
    println!("to the {message}");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let url = format!("sqlite://{}", folder.path().join("trips.db").display());
    let settings = Settings::builder().set("fusee.dataSource.url", url).build()?;
    let open = || Engine::builder(&settings).handler(Handler::workflow(book_trip)).open();

    let engine = open()?;
    let cities = ["Lisbon", "Oslo", "Quito"];
    let trips = cities.map(|city| NewJob::new(&Trip { city: city.to_owned() }).unique(city).keep_result());
    let ids = engine.client().enqueue_many(trips)?;
    let rejection = Decision::Rejected { reason: "it is over budget".to_owned() };
    // A signal is stored, so it does not matter whether its workflow is waiting yet.
    engine.client().signal(Recipient::unique("Lisbon"), Signal::new("decision", Decision::Approved))?;
    engine.client().signal(Recipient::unique("Oslo"), Signal::new("decision", rejection))?;
    engine.wait_until_idle()?;

    println!("--- replacing the engine ---");
    drop(engine);
    let engine = open()?;
    for (city, id) in cities.into_iter().zip(ids) {
        match engine.client().wait_for::<Vec<String>>(id, Duration::from_secs(60)) {
            Ok(bookings) => println!("{city} is booked: {}", bookings.join(" and ")),
            Err(error @ fusee::Error::JobFailed { .. }) => println!("{city} is off: {error}"),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
