//! Instances and clients that differ in `fusee.history.keep`. The database holds the one value that counts.

use std::time::Duration;

use fusee::{Client, JobFilter, JobState};

use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        those_without_the_setting_keep_history_as_the_cluster_does,
        a_client_stores_its_setting_if_none_is_stored,
        a_client_does_not_overwrite_the_stored_setting,
        an_engine_that_turns_history_off_prunes_what_is_left,
    ],
}

const ON: [Setting<'_>; 1] = [(HISTORY, "PT1H")];
const OFF: [Setting<'_>; 1] = [(HISTORY, "PT0S")];

fn client(db: &Db, settings: &[Setting<'_>]) -> Client {
    db.client();
    Client::connect(&db.settings(settings)).unwrap()
}

/// Cancels a new job through the client, and says whether that job stays as history.
fn keeps_history(client: &Client) -> bool {
    let id = client.enqueue(blocking(9, &[]).after(Duration::from_secs(3600))).unwrap();
    assert!(client.jobs().cancel(id).unwrap());
    client.jobs().get(id).unwrap().is_some()
}

fn those_without_the_setting_keep_history_as_the_cluster_does(db: &Db) {
    let earlier = client(db, &[]);
    assert!(!keeps_history(&earlier));
    db.engine(&ON).shutdown();
    assert!(keeps_history(&client(db, &[])), "a new client left a hole");
    let ids = db.enqueue_many(one_of_each(&[]));
    let _engine = db.engine(&[]);
    db.await_jobs_left(0);
    assert!(ids.iter().all(|&id| db.state(id) == Some(JobState::Finished)), "an engine left a hole");
    wait_until("the earlier client to follow", || keeps_history(&earlier));
}

fn a_client_stores_its_setting_if_none_is_stored(db: &Db) {
    assert!(keeps_history(&client(db, &ON)));
    assert!(keeps_history(&client(db, &[])), "the first client's setting was not stored");
}

fn a_client_does_not_overwrite_the_stored_setting(db: &Db) {
    for (stored, own, is_kept) in [(ON, OFF, true), (OFF, ON, false)] {
        db.engine(&stored).shutdown();
        assert_eq!([&own[..], &[]].map(|settings| keeps_history(&client(db, settings))), [is_kept; 2]);
    }
}

fn an_engine_that_turns_history_off_prunes_what_is_left(db: &Db) {
    let engine = db.engine(&ON);
    let finished = engine.client().enqueue(blocking(0, &[]).business_key("7")).unwrap();
    wait_until("the job's end", || db.state(finished) == Some(JobState::Finished));
    assert!(keeps_history(engine.client()));
    engine.shutdown();
    let _engine = db.engine(&OFF);
    wait_until("the pruning", || db.client().jobs().find(&JobFilter::default(), None, 9).unwrap().is_empty());
    assert!(!keeps_history(&client(db, &[])));
    assert_eq!(db.numbers("SELECT count(*) AS n FROM {}keys"), [0]);
}
