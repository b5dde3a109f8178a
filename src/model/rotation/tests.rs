use proptest::prelude::*;

use super::*;
use crate::job::JobId;
use crate::time::DbTime;

/// A tenant's jobs, its weight, and whether it is stopped.
type Tenant = (usize, usize, bool);

fn name(index: usize) -> TenantName {
    format!("t{index:02}").parse().unwrap()
}

/// Claims until nothing is left, and returns the tenants in the order in which their jobs were shared out. Each scan
/// reaches at most `reach` tenants.
fn drain(tenants: &[Tenant], most: usize, reach: usize) -> Vec<Vec<usize>> {
    let (mut left, mut rotation) = (Vec::from_iter(tenants.iter().map(|it| it.0)), Rotation::default());
    let mut claims = Vec::new();
    while !rotation.has_come_to_rest(claims.last().map_or(0, Vec::len)) {
        let is_in =
            |stretch: &Stretch, index| (&*stretch.first..&*stretch.before).contains(&name(index).as_str());
        let in_stretch =
            |stretch| Vec::from_iter((0..left.len()).filter(|&it| is_in(&stretch, it) && left[it] > 0));
        let mut ring: Vec<_> = rotation.ring(Position::START).into_iter().flat_map(in_stretch).collect();
        let is_whole_ring = ring.len() <= reach;
        ring.truncate(reach);
        let turn = |&index: &usize| Turn {
            found: vec![(Position::START, LockToken::new(JobId::NONE, 0, 0)); left[index]],
            weight: tenants[index].1,
            allowed: if tenants[index].2 { 0 } else { usize::MAX },
            ..Turn::new(name(index))
        };
        let mut turns: Vec<_> = ring.iter().map(turn).collect();
        rotation.share(&mut turns, most, 1, is_whole_ring);
        ring.iter().zip(&turns).for_each(|(&index, turn)| left[index] -= turn.share);
        claims.push(ring.iter().zip(&turns).flat_map(|(&index, turn)| [index].repeat(turn.share)).collect());
    }
    claims
}

#[test]
fn a_turn_goes_on_in_the_next_claim() {
    let order = drain(&[(7, 3, false), (3, 1, false)], 1, 9).concat();
    assert_eq!(order, [0, 0, 0, 1, 0, 0, 0, 1, 0, 1]);
}

#[test]
fn claims_come_to_rest_when_their_shares_cannot_be_locked() {
    let mut rotation = Rotation::default();
    let is_at_rest = |_: &u8| {
        rotation.share(&mut [Turn { may_have_more: true, allowed: 9, ..Turn::new(name(0)) }], 1, 1, false);
        rotation.has_come_to_rest(0)
    };
    assert_eq!((1..9).find(is_at_rest), Some(3));
}

#[test]
fn a_lone_backlog_gets_what_the_others_leave_of_a_claim() {
    assert_eq!(drain(&[(9, 1, false), (1, 1, false)], 5, 9)[0], [0, 0, 0, 0, 1]);
}

#[test]
fn only_a_tenant_with_many_jobs_has_a_cursor_and_only_until_the_rewind() {
    let (mut rotation, from) = (Rotation::default(), Position { due_at: DbTime(7), seq: 7 });
    let cursors = |rotation: &Rotation| {
        Vec::from_iter(
            rotation.ring(Position::START).into_iter().filter(|it| it.from == from).map(|it| it.first),
        )
    };
    rotation.advance(&name(1), JOBS_FOR_CURSOR, from);
    (2..99).for_each(|index| rotation.advance(&name(index), JOBS_FOR_CURSOR - 1, from));
    assert_eq!(cursors(&rotation), ["t01"]);
    rotation.rewind();
    assert_eq!(cursors(&rotation), [""; 0]);
}

proptest! {
    #![proptest_config(crate::testing::seeded(300))]

    #[test]
    fn tenants_with_jobs_left_are_never_more_than_a_turn_apart(
        tenants in prop::collection::vec((0..30_usize, 1..4_usize, prop::bool::weighted(0.3)), 0..12),
        most in 1..9_usize,
        reach in 1..14_usize,
    ) {
        let mut served = vec![0; tenants.len()];
        for claim in drain(&tenants, most, reach) {
            prop_assert!(claim.len() <= most);
            claim.into_iter().for_each(|index| served[index] += 1);
            let turns = |index: usize| served[index] as f64 / tenants[index].1 as f64;
            let furthest = (0..tenants.len()).map(turns).fold(0.0, f64::max);
            for (index, &(jobs, _, is_stopped)) in tenants.iter().enumerate() {
                prop_assert!(is_stopped || served[index] == jobs || furthest - turns(index) <= 1.0 + 1e-9);
            }
        }
        let all = tenants.iter().map(|&(jobs, _, is_stopped)| if is_stopped { 0 } else { jobs });
        prop_assert_eq!(served, Vec::from_iter(all));
    }
}
