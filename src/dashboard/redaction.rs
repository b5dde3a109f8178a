//! What the pages show of the texts that may hold an application's data. Every such text must pass through here.

use std::hash::{BuildHasher, RandomState};

use super::visit::Visit;
use crate::{JobType, Reason};

/// A text is cut to this length for display, because browsers are slow to lay out more.
const SHOWN_BYTES: usize = 64 << 10;

type Redact = Box<dyn Fn(&JobType, &str) -> String + Send + Sync>;

#[derive(Default)]
pub(super) struct Redaction {
    pub of_payloads: Option<Redact>,
    pub of_others: Option<Redact>,
    /// Its key is random, so that nobody can test a guess at a hidden cause against a link.
    hasher: RandomState,
}

impl Visit {
    pub fn payload(&self, job_type: &JobType, payload: &str) -> String {
        let redacted = self.redaction().of_payloads.as_ref().map(|redact| redact(job_type, payload));
        shorten(redacted.as_deref().unwrap_or(payload))
    }

    /// An error, a result or another text that may quote a payload.
    pub fn private(&self, job_type: &JobType, text: &str) -> String {
        match &self.redaction().of_others {
            Some(redact) => shorten(&redact(job_type, text)),
            None if self.hides_errors() => "(hidden)".to_owned(),
            None => shorten(text),
        }
    }

    pub fn reason(&self, job_type: &JobType, reason: &Reason) -> String {
        let mut reason = reason.clone();
        if let Reason::Halted { cause, .. } = &mut reason {
            *cause = self.private(job_type, cause);
        }
        reason.to_string()
    }

    pub fn hides_errors(&self) -> bool {
        self.redaction().of_payloads.is_some() || self.redaction().of_others.is_some()
    }

    /// Stands for a cause in a link, where the cause itself is hidden or empty. It holds only in this process.
    pub fn token_of(&self, cause: &str) -> String {
        match cause {
            "" => "no-message".to_owned(),
            _ => format!("{:016x}", self.redaction().hasher.hash_one(cause)),
        }
    }
}

fn shorten(text: &str) -> String {
    match text.len() > SHOWN_BYTES {
        true => format!("{}… ({} bytes in all)", &text[..text.floor_char_boundary(SHOWN_BYTES)], text.len()),
        false => text.to_owned(),
    }
}
