//! The stored numbers that templates name, as in `state = {State::Dead}`.

use super::links::KeyKind;
use super::{JobState, State};
use crate::job::Failure;

macro_rules! constants {
    ($($type:ident: $($variant:ident),*;)*) => {
        pub(super) fn named(name: &str) -> Option<i64> {
            match name {
                $($(concat!(stringify!($type), "::", stringify!($variant)) => {
                    Some($type::$variant as i64)
                })*)*
                _ => None,
            }
        }
    };
}

constants! {
    State: Async, Timer, Waiting, Suspended, Dead, Service, Spent, Joining, Finished, Cancelled;
    JobState: Ready, Running, Scheduled, Waiting, Suspended, Dead, Finished, Cancelled;
    Failure: LOG_LENGTH;
    KeyKind: Unique, Business, Member, LostMember;
}
