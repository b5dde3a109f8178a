//! Checks the tenants' rates against the times at which their handlers started.

use crate::load_test::jobs::shape::Span;
use crate::load_test::jobs::transfers::{LIMITED_TENANTS, TENANT_RATE, TENANT_SESSIONS, limited_tenant};

/// A port lets the starts of this many seconds add up.
const BURST: f64 = 0.02;

/// Counts the starts that came too soon after those before them.
///
/// A port limits when jobs are admitted, and a frozen instance starts its jobs later than that. So a stretch of time may
/// have as many more starts as the tenant can have jobs in flight.
pub fn starts_over_rate(spans: &[Span]) -> u64 {
    let (rate, mut breaches) = (f64::from(TENANT_RATE), 0);
    for tenant in 0..LIMITED_TENANTS {
        let own = spans.iter().filter(|span| limited_tenant(span.n) == Some(tenant));
        let mut starts: Vec<_> = own.map(|span| span.start).collect();
        starts.sort_unstable();
        let mut surplus = 0.0;
        for pair in starts.windows(2) {
            surplus = (surplus + 1.0 - rate * (pair[1] - pair[0]) as f64 / 1e9).max(0.0);
            breaches += u64::from(surplus > rate * BURST + f64::from(TENANT_SESSIONS));
        }
    }
    breaches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_that_starts_too_fast_is_seen() {
        let spans = |gap_millis: u64| {
            Vec::from_iter((0..50).map(|n| Span { n: 16, start: n * gap_millis * 1_000_000, end: 0 }))
        };
        assert_eq!([10, 8].map(|gap| starts_over_rate(&spans(gap)) > 0), [false, true]);
    }
}
