//! The names that templates may use besides fragments: stored numbers, as in `state = {State::Dead}`, and objects.

use crate::job::Failure;
use crate::model::{
    Flags, JobState, KeyKind, LARGE_CLAIM, LONGEST_DEFERRAL, NAMES_PER_RECHECK, RecheckKind, Stage, State,
    StepKind, TAKEOVERS_COUNTED,
};
use crate::time::DbTime;

/// The tables, indexes, functions, constraints and the channel for wake-ups. Any other name in a template is a typing mistake.
pub(super) const OBJECTS: &[&str] = &[
    "activity",
    "admissions",
    "admissions_expires_at",
    "checkpoint",
    "claim",
    "claim_jobs",
    "claim_turns",
    "finish",
    "finish_jobs",
    "finish_one",
    "inbox",
    "inbox_chk_2",
    "insert_jobs",
    "instances",
    "jobs",
    "jobs_due",
    "jobs_lane",
    "jobs_tenant",
    "jobs_turn",
    "keys",
    "keys_job_id",
    "lane",
    "locks",
    "losses",
    "losses_lost_at",
    "messages",
    "messages_job_id",
    "migrations",
    "nudges",
    "nudges_due_at",
    "pass_on",
    "poll",
    "ports",
    "replicas",
    "replicas_session_id",
    "results",
    "results_expires_at",
    "scan_tenants",
    "sessions",
    "sessions_backup",
    "sessions_owner",
    "settings",
    "signal_keys",
    "slots",
    "steps",
    "subscriptions",
    "survey",
    "take_turn",
    "tenants",
    "trails",
    "wake",
    "workers",
];

macro_rules! constants {
    ($($type:ident: $($variant:ident),*;)*) => {
        pub(super) fn named(name: &str) -> Option<i64> {
            match name {
                $($(concat!(stringify!($type), "::", stringify!($variant)) => {
                    Some($type::$variant as i64)
                })*)*
                "TAKEOVERS_COUNTED" => Some(TAKEOVERS_COUNTED.into()),
                "LAST_RECHECK_KIND" => RecheckKind::ALL.last().map(|&kind| kind as i64),
                "NAMES_PER_RECHECK" => Some(NAMES_PER_RECHECK as i64),
                "LARGE_CLAIM" => Some(LARGE_CLAIM as i64),
                "LONGEST_DEFERRAL" => Some(LONGEST_DEFERRAL.as_micros() as i64),
                "NEVER" => Some(DbTime::NEVER.0),
                _ => Flags::from_name(name.strip_prefix("Flags::")?).map(|flags| flags.bits()),
            }
        }
    };
}

constants! {
    State: Async, Timer, Waiting, Suspended, Dead, Spent, Joining, Finished, Cancelled, TenantAsync, TenantTimer, KeyTimer;
    JobState: Ready, Running, Scheduled, Waiting, Suspended, Dead, Finished, Cancelled;
    Failure: LOG_LENGTH;
    KeyKind: Unique, Business, Member, LostMember, Predecessor;
    RecheckKind: Key;
    Stage: Open, Fatal;
    StepKind: Job, Compensation, Deadline, Rollback;
}
