//! Pins the JSON that is stored in the tables. A renamed field would be read as missing, and for a job's links that
//! would drop its keys without any error.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::job::{Links, PortLimits, Series, Throttle};
use crate::model::{Detail, Load};

/// Reads a stored value and writes it again. Any field that the type no longer knows is lost on the way.
fn assert_survives<T: Serialize + DeserializeOwned>(stored: Value) {
    let read: T = serde_json::from_str(&stored.to_string()).unwrap();
    assert_eq!(serde_json::to_value(read).unwrap(), stored);
}

#[test]
fn links_keep_their_fields() {
    for due in
        [json!("Now"), json!({"After": {"secs": 5, "nanos": 0}}), json!({"At": "2040-01-01T00:00:00Z"})]
    {
        assert_survives::<Links>(json!({
            "exclusive": "order", "is_strict": true, "unique": "once", "business": "4711", "is_join": true,
            "leeway": {"secs": 9, "nanos": 0},
            "predecessor": "01a2e0dd-a614-7175-b434-6c6ec26f2239", "workflow": "01a2e0dd-a614-7175-b434-6c6ec26f2230",
            "follow_up": {
                "id": "00000000-0000-0000-0000-000000000000", "job_type": "step", "queue": "default", "priority": 1,
                "due": due, "retry": "R3/PT1S", "payload": "7", "metadata": "{}", "series": null,
                "keeps_result": true, "tenant": "acme", "links": {"business": "4711"},
            },
        }));
    }
}

#[test]
fn a_series_keeps_its_fields() {
    let schedule = json!({"expression": "0 0 3 * * ?", "zone": "Europe/Paris"});
    let cursor = json!({
        "schedule": schedule, "missed": "last", "origin": 1798894223084719_i64, "next": 1798941600000000_i64,
        "is_retrying": true, "dropped": 1, "edition": 2,
    });
    let retry = json!({"scheduled_at": 1, "due_at": 2, "attempts": 3});
    let mut series = cursor.clone();
    series["task"] = json!({
        "name": "task", "declared_schedule": schedule, "declared_enabled": true, "is_rescheduled": true,
        "enabled": false, "run_now": 4, "last_run": {"at": "2027-01-02T12:50:23Z", "error": "no"},
        "declared_cursor": cursor, "overdue": [{"cursor": cursor, "until": 5}], "retry": retry, "extra_retries": [retry],
    });
    assert_survives::<Series>(series);
}

#[test]
fn a_step_keeps_its_fields() {
    assert_survives::<Detail>(json!({
        "attempts": 2, "due_at": 1798941600000000_i64, "child": "01a2e0dd-a614-7175-b434-6c6ec26f2239",
        "is_withdrawn": true,
    }));
}

#[test]
fn ports_and_instances_keep_their_fields() {
    assert_survives::<PortLimits>(json!({
        "max_sessions": 8, "low_threshold": 2, "rate_limit": "100/PT1S", "stop_after_failures": 3,
        "trial_interval": "PT30S", "per_tenant": {"max_sessions": 2, "rate_limit": "10/PT1M"},
    }));
    assert_survives::<Throttle>(json!({
        "is_blocked": true, "failures_in_a_row": 1, "total": 2, "errors": 3, "times_blocked": 4, "reset_at": 5,
        "next_by_rate": 6, "next_trial": 7,
    }));
    assert_survives::<Load>(json!({
        "threads": 1, "max_threads": 2, "max_async_handlers": 3, "queued": 4, "queue_size": 5, "held": 6,
    }));
}
