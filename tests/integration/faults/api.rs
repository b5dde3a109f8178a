//! Mistakes that the API refuses, and the forms of argument that it accepts.

use std::sync::Arc;

use fusee::{Handler, Hook, Job, JobType, ListenerPort, Metadata, NewJob, QueueName};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::support::connection::with_connection_type;
use crate::support::script::{Blank, Step, blocking, many};
use crate::support::{BATCH, Db, RETRY, assert_mentions, wait_until};

crate::tests! {
    all: [
        a_transactional_handler_that_forgets_within_is_refused,
        a_follow_up_passes_the_enqueueing_hook,
        a_handler_knows_its_business_key_and_its_last_attempt,
        a_port_is_created_and_changed_while_the_engine_runs,
    ],
    sqlite: [names_and_jobs_are_taken_by_value_or_by_reference],
}

#[derive(Serialize, Deserialize)]
struct Probe;

impl Job for Probe {
    const TYPE: &str = "probe";
}

fn a_transactional_handler_that_forgets_within_is_refused(db: &Db) {
    let forgetful = with_connection_type!(db.url, C => Handler::transactional(|Probe, _: &mut C, context| {
        let client = context.client();
        for refused in [client.tasks().run_now("task"), client.topics().unsubscribe("subscription")] {
            assert_mentions(refused.unwrap_err(), &["Client::detached"]);
        }
        Ok(client.enqueue(blocking(0, &[])).map(drop)?)
    }));
    let engine = db.builder("a", &[(RETRY, "R1/PT0S")]).handler(forgetful).open().unwrap();
    let dead = db.await_dead(engine.client().enqueue(Probe).unwrap());
    assert_mentions(&dead.failures[0].message, &["Client::within", "Client::detached"]);
    assert!(!dead.failures[0].message.contains("panicked"));
    assert_eq!((db.counts().total(), db.journal.order().len()), (1, 0));
}

fn a_follow_up_passes_the_enqueueing_hook(db: &Db) {
    struct Stamp;
    impl Hook for Stamp {
        fn enqueueing(&self, job_type: &JobType, metadata: &mut Metadata) {
            metadata.insert("stamp".into(), job_type.to_string());
        }
    }
    let seen = Arc::<Mutex<Option<Metadata>>>::default();
    let own = seen.clone();
    let probe = Handler::blocking(move |Probe, context| {
        *own.lock() = Some(context.metadata());
        Ok(())
    });
    let engine = db.builder("a", &[]).hook(Stamp).handler(probe).open().unwrap();
    let id = engine.client().enqueue(blocking(0, &[Step::GiveUp]).on_dead(Probe)).unwrap();
    wait_until("the follow-up", || seen.lock().is_some());
    let metadata = seen.lock().take().unwrap();
    assert_eq!((&*metadata["stamp"], &metadata["dead_job"]), ("probe", &id.to_string()));
}

fn a_handler_knows_its_business_key_and_its_last_attempt(db: &Db) {
    let probe = with_connection_type!(db.url, C => Handler::transactional(|Probe, _: &mut C, context| {
        let key = context.business_key()?.map_or("none".to_owned(), |key| key.to_string());
        Err(format!("{key} {}", context.is_last_attempt()).into())
    }));
    let engine = db.builder("a", &[(RETRY, "R2/PT0S")]).handler(probe).open().unwrap();
    for (job, key) in [(NewJob::new(Probe).business_key("order 7"), "order 7"), (Probe.into(), "none")] {
        let dead = db.await_dead(engine.client().enqueue(job).unwrap());
        let messages = Vec::from_iter(dead.failures.into_iter().map(|failure| failure.message));
        assert_eq!(messages, [format!("{key} false"), format!("{key} true")]);
    }
}

fn a_port_is_created_and_changed_while_the_engine_runs(db: &Db) {
    let engine = db.engine(&[(BATCH, "10")]);
    let port = |most| ListenerPort::new("port", QueueName::default()).max_sessions(most).low_threshold(most);
    engine.client().ports().declare(port(2)).unwrap();
    engine.client().enqueue_many(many(blocking, 0..6, &[Step::Gate])).unwrap();
    db.journal.await_starts(2);
    assert_eq!(db.counts().running, 2);
    engine.client().ports().declare(port(4)).unwrap();
    db.journal.await_starts(4);
    assert_eq!(db.counts().running, 4);
    assert_mentions(engine.client().ports().declare(port(0)).unwrap_err(), &["maxSessions"]);
    db.journal.open_gate();
    db.await_jobs_left(0);
}

fn names_and_jobs_are_taken_by_value_or_by_reference(db: &Db) {
    let (text, client) = ("mail".to_owned(), db.client());
    let name: QueueName = text.parse().unwrap();
    let jobs = [
        NewJob::new(&Blank).queue(text.as_str()).exclusive(&text),
        NewJob::new(Blank).queue(&name).business_key(text.as_str()),
        NewJob::new(Blank).queue(name.clone()).on_dead(&Blank),
        NewJob::new(Blank).queue(text),
    ];
    for id in client.enqueue_many(&jobs).unwrap() {
        assert_eq!(db.job(id).queue, name);
    }
    client.enqueue(&Blank).and(client.enqueue(Blank)).and(client.enqueue(&jobs[3])).unwrap();
    assert_eq!(client.enqueue_many(&[Blank, Blank]).unwrap().len(), 2);
}
