//! When a failed job runs again.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::time::{format_duration, parse_duration};

/// Twelve doubling delays from one second and then 23 of an hour add up to a day.
const EXPONENTIAL_ATTEMPTS: u32 = 36;
const EXPONENTIAL_CEILING: Duration = Duration::from_secs(3600);
const JITTER: f64 = 0.2;
const MAX_TEXT_BYTES: usize = 8 << 10;

/// How often a job is attempted, and how long it waits between attempts.
///
/// | Text | Meaning |
/// |---|---|
/// | `exponential` (default) | 1 s, 2 s, 4 s and so on up to an hour, each ±20%: 36 attempts in about a day |
/// | `R5/PT10S` | 5 attempts in all, 10 seconds apart |
/// | `R/PT10S` | attempts without end |
/// | `PT1M,PT5M` | one retry for each delay |
///
/// ```
/// let policy: fusee::RetryPolicy = "R3/PT10S".parse()?;
/// assert_eq!(policy, fusee::RetryPolicy::fixed(3, std::time::Duration::from_secs(10)));
/// # Ok::<(), fusee::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RetryPolicy(Rule);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Rule {
    #[default]
    Exponential,
    Fixed {
        attempts: Option<u32>,
        delay: Duration,
    },
    Delays(Vec<Duration>),
    /// For timers in memory, and never stored: the first retry is immediate.
    Eager {
        retries: Option<u32>,
        delay: Duration,
    },
}

impl RetryPolicy {
    /// This many attempts in all, `delay` apart. The first attempt is always made.
    pub fn fixed(attempts: u32, delay: Duration) -> Self {
        Self(Rule::Fixed { attempts: Some(attempts.max(1)), delay })
    }

    /// Attempts without end, `delay` apart.
    pub fn forever(delay: Duration) -> Self {
        Self(Rule::Fixed { attempts: None, delay })
    }

    /// One attempt and no retry.
    pub fn never() -> Self {
        Self::fixed(1, Duration::ZERO)
    }

    pub(crate) fn eager(retries: Option<u32>, delay: Duration) -> Self {
        Self(Rule::Eager { retries, delay })
    }

    /// The wait after attempt number `failed`, or `None` if that was the last. `chance` is in `0..1`.
    pub(crate) fn delay_after(&self, failed: u32, chance: f64) -> Option<Duration> {
        let earlier = failed.saturating_sub(1);
        match &self.0 {
            Rule::Exponential => (failed < EXPONENTIAL_ATTEMPTS).then(|| {
                let delay = Duration::from_secs(1 << earlier).min(EXPONENTIAL_CEILING);
                delay.mul_f64(1.0 + JITTER * (2.0 * chance - 1.0))
            }),
            Rule::Fixed { attempts, delay } => attempts.is_none_or(|all| failed < all).then_some(*delay),
            Rule::Eager { retries, delay } => {
                retries.is_none_or(|all| earlier < all).then(|| *delay * earlier.min(1))
            }
            Rule::Delays(delays) => delays.get(earlier as usize).copied(),
        }
    }
}

impl FromStr for RetryPolicy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(Error::Invalid("the retry policy is over the limit of 8 KiB".to_owned()));
        }
        parse_rule(text.trim()).map(Self).map_err(|cause| {
            Error::Invalid(format!("{cause}; a retry policy is `exponential`, `R5/PT10S` or `PT1M,PT5M`"))
        })
    }
}

fn parse_rule(text: &str) -> Result<Rule> {
    if text.eq_ignore_ascii_case("exponential") {
        return Ok(Rule::Exponential);
    }
    let Some((count, delay)) = text.strip_prefix(['R', 'r']).and_then(|rest| rest.split_once('/')) else {
        return text.split(',').map(parse_duration).collect::<Result<_>>().map(Rule::Delays);
    };
    let attempts = match count.parse() {
        Ok(attempts @ 1..) => Some(attempts),
        _ if count.is_empty() => None,
        _ => return Err(Error::Invalid(format!("{count:?} is not a number of attempts from 1 up"))),
    };
    Ok(Rule::Fixed { attempts, delay: parse_duration(delay)? })
}

impl fmt::Display for RetryPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Rule::Exponential => f.write_str("exponential"),
            Rule::Fixed { attempts: Some(all), delay } => write!(f, "R{all}/{}", format_duration(*delay)),
            Rule::Fixed { attempts: None, delay } => write!(f, "R/{}", format_duration(*delay)),
            Rule::Eager { delay, .. } => write!(f, "at once, and then every {}", format_duration(*delay)),
            Rule::Delays(delays) => {
                f.write_str(&delays.iter().copied().map(format_duration).collect::<Vec<_>>().join(","))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn delays(text: &str, chance: f64) -> Vec<u64> {
        let policy: RetryPolicy = text.parse().unwrap();
        (1..).map_while(|failed| policy.delay_after(failed, chance)).map(|delay| delay.as_secs()).collect()
    }

    #[test]
    fn counts_attempts_in_all() {
        assert_eq!(delays("R3/PT10S", 0.0), [10, 10]);
        assert_eq!(delays("R1/PT10S", 0.0), [0; 0]);
        assert_eq!(delays("PT1M, PT5M", 0.0), [60, 300]);
    }

    #[test]
    fn the_default_doubles_for_about_a_day() {
        let middle = delays("exponential", 0.5);
        assert_eq!(middle[..4], [1, 2, 4, 8]);
        assert_eq!(middle.iter().sum::<u64>() / 3600, 24);
        assert_eq!(delays("exponential", 0.0).last(), Some(&2880));
    }

    #[test]
    fn refuses_what_it_cannot_read() {
        for text in ["", "R0/PT1S", "R-1/PT1S", "R3", "3", "R3/", "PT1M,,PT2M", "R3/P1M"] {
            assert!(text.parse::<RetryPolicy>().is_err(), "{text}");
        }
    }

    fn any_policy() -> impl Strategy<Value = RetryPolicy> {
        let delay = || (0..10_000_000_000_u64).prop_map(Duration::from_millis);
        prop_oneof![
            Just(RetryPolicy::default()),
            (any::<u32>(), delay()).prop_map(|(attempts, delay)| RetryPolicy::fixed(attempts, delay)),
            delay().prop_map(RetryPolicy::forever),
            prop::collection::vec(delay(), 1..6).prop_map(|delays| RetryPolicy(Rule::Delays(delays))),
        ]
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn text_round_trips(policy in any_policy()) {
            prop_assert_eq!(policy.to_string().parse::<RetryPolicy>().unwrap(), policy);
        }

        #[test]
        fn a_spent_policy_stays_spent(policy in any_policy(), failed in 1..u32::MAX, shift in 0..32_u32) {
            let failed = u32::max(failed >> shift, 1);
            prop_assert!(policy.delay_after(failed, 0.5).is_some() || policy.delay_after(failed + 1, 0.5).is_none());
        }

        #[test]
        fn no_text_panics(text in "[Rr]?[0-9/,PTSMHD. -]{0,16}") {
            let _ = text.parse::<RetryPolicy>().map(|policy| policy.delay_after(1, 0.9));
        }
    }
}
