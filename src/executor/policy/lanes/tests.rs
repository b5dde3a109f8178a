use proptest::prelude::*;

use super::*;

const NOW: DbTime = DbTime(0);

const THREADS: Target = Target { handler: 0, pool: PoolKind::Threads, batch_size: 1 };

fn lane(queue: impl ToString, job_type: u8, priority: i32) -> Lane {
    let (queue, job_type) = (queue.to_string().parse().unwrap(), job_type.to_string().parse().unwrap());
    Lane::new(queue, job_type, priority)
}

fn poll(lanes: &mut Lanes, found: impl IntoIterator<Item = Lane>) {
    lanes.rewind(found.into_iter().map(|lane| (lane, Position { due_at: NOW, seq: 0 }, THREADS)), NOW);
    lanes.exchange();
}

/// Makes a claim for one job, which the lane has unless `is_dry`, and returns the lane.
fn claim_one(lanes: &mut Lanes, is_dry: bool) -> Option<Lane> {
    let plan = lanes.plan(*lanes.pools_with_work().first()?, 1, 8);
    lanes.advance(&plan, (!is_dry).then_some((0, plan.slices[0].from)).into_iter());
    Some(Lane::clone(&plan.slices[0].lane))
}

/// Drains jobs given as (queue, type, priority), and returns each claim's jobs by their place in the input. The queues
/// from 3 on have ports.
fn drain(jobs: &[(u8, u8, i32)], batch: usize) -> Vec<Vec<usize>> {
    let lane = |at: usize| Lane { has_port: jobs[at].0 >= 3, ..lane(jobs[at].0, jobs[at].1, jobs[at].2) };
    let position = |at: usize| Position { due_at: NOW, seq: at as i64 };
    let heads: HashMap<_, _> = (0..jobs.len()).rev().map(|at| (lane(at), position(at))).collect();
    let mut lanes = Lanes::new(Ranking::new(1).into(), 0);
    lanes.rewind(heads.into_iter().map(|(lane, from)| (lane, from, THREADS)), NOW);
    lanes.exchange();
    let mut claims = Vec::new();
    while !lanes.pools_with_work().is_empty() {
        let plan = lanes.plan(PoolKind::Threads, batch, 2);
        let first = &plan.slices[0].lane;
        let fits = |lane: &Lane| if first.has_port { lane.queue == first.queue } else { !lane.has_port };
        assert!(plan.slices.iter().all(|slice| fits(&slice.lane)), "a port's queue is claimed by itself");
        let in_slice = |slice: &Slice, at: usize| lane(at) == *slice.lane && position(at) >= slice.from;
        let slices = plan.slices.iter().enumerate();
        let taken: Vec<_> = slices
            .flat_map(|(n, slice)| {
                (0..jobs.len()).filter(|&at| in_slice(slice, at)).take(slice.limit).map(move |at| (n, at))
            })
            .take(batch)
            .collect();
        lanes.advance(&plan, taken.iter().map(|&(slice, at)| (slice, position(at))));
        claims.push(taken.into_iter().map(|(_, at)| at).collect());
    }
    claims
}

#[test]
fn a_backlog_starves_no_other_queue_even_with_a_higher_priority() {
    let jobs = [(0, 0, 9), (0, 0, 9), (0, 0, 9), (1, 0, 0), (1, 0, 0)];
    assert_eq!(drain(&jobs, 1).concat(), [0, 3, 1, 4, 2]);
}

#[test]
fn one_claim_spans_priorities() {
    assert_eq!(drain(&[(0, 0, 1), (0, 0, 3), (0, 0, 2)], 10), [[1, 2, 0]]);
}

#[test]
fn a_stream_of_new_queues_starves_no_backlog() {
    for has_port in [false, true] {
        let in_queue = |name: String| Lane { has_port, ..lane(name, 0, 0) };
        let (mut lanes, backlog) = (Lanes::new(Ranking::new(1).into(), 0), in_queue("backlog".to_owned()));
        let (mut waiting, mut turns) = (vec![backlog.clone()], 0);
        for new in 0..100 {
            waiting.push(in_queue(format!("new {new}")));
            poll(&mut lanes, waiting.clone());
            let served = claim_one(&mut lanes, false).unwrap();
            turns += usize::from(served == backlog);
            waiting.retain(|lane| *lane != served || *lane == backlog);
        }
        // Each of the backlog's turns leaves one more new queue waiting, so its nth round takes about n claims.
        assert!(turns >= 10, "{turns}");
    }
}

#[test]
fn a_thread_yields_a_queue_until_the_other_has_claimed_its_more_urgent_jobs() {
    let ranking = Arc::new(Ranking::new(2));
    let [mut routine, mut urgent] = [0, 1].map(|source_id| Lanes::new(ranking.clone(), source_id));
    poll(&mut routine, [lane("shared", 0, 0)]);
    assert_eq!(claim_one(&mut routine, false), None, "the other has not polled");
    poll(&mut urgent, [lane("shared", 0, 5)]);
    routine.exchange();
    assert_eq!((claim_one(&mut routine, false), routine.has_due_jobs()), (None, true));

    assert_eq!(claim_one(&mut urgent, true), Some(lane("shared", 0, 5)));
    assert!(urgent.exchange(), "the thread that yields must be woken");
    routine.exchange();
    assert_eq!(claim_one(&mut routine, false), Some(lane("shared", 0, 0)));
}

#[test]
fn a_free_slot_ends_the_rest_of_its_own_port_alone() {
    let [a, b] = ["a", "b"].map(|queue| Lane { has_port: true, ..lane(queue, 0, 0) });
    let mut lanes = Lanes::new(Ranking::new(1).into(), 0);
    poll(&mut lanes, [a.clone(), b.clone()]);
    (0..2).for_each(|_| lanes.rest(&lanes.plan(PoolKind::Threads, 1, 8), Duration::from_secs(3600)));
    assert_eq!(claim_one(&mut lanes, false), None);
    let next_end = lanes.end_rests(Instant::now(), [b.queue.clone()]).unwrap();
    assert_eq!([true; 2].map(|is_dry| claim_one(&mut lanes, is_dry)), [Some(b), None]);
    assert_eq!((lanes.end_rests(next_end, []), claim_one(&mut lanes, false)), (None, Some(a)));
}

#[test]
fn ports_that_refuse_every_claim_starve_no_other_queue() {
    let full = ["a", "b", "c"].map(|queue| Lane { has_port: true, ..lane(queue, 0, 0) });
    let mut lanes = Lanes::new(Ranking::new(1).into(), 0);
    poll(&mut lanes, full.into_iter().chain([lane("healthy", 0, 0)]));
    let mut served = 0;
    for _ in 0..40 {
        lanes.end_rests(Instant::now(), []);
        match lanes.plan(PoolKind::Threads, 1, 8) {
            plan if plan.slices[0].lane.has_port => lanes.rest(&plan, Duration::ZERO),
            _ => served += claim_one(&mut lanes, false).iter().count(),
        }
    }
    assert_eq!(served, 10);
}

#[test]
fn a_lane_whose_tenants_are_held_back_lets_lower_priorities_go_until_its_hold_ends() {
    let (urgent, routine) = (Lane { has_tenants: true, ..lane("q", 0, 5) }, lane("q", 0, 0));
    let mut lanes = Lanes::new(Ranking::new(1).into(), 0);
    poll(&mut lanes, [routine.clone(), urgent.clone(), lane("q", 0, 5)]);
    let plan = lanes.plan(PoolKind::Threads, 9, 8);
    assert_eq!(Vec::from_iter(plan.slices.iter().map(|slice| &*slice.lane)), [&urgent]);
    assert!(plan.rotation.without_tenant.is_some(), "the jobs without a tenant take their turn in that lane");

    lanes.hold(&plan, Duration::from_secs(3600));
    assert_eq!((claim_one(&mut lanes, false), lanes.held()), (Some(routine), 1));
    lanes.end_rests(Instant::now(), [urgent.queue.clone()]);
    assert_eq!(claim_one(&mut lanes, false), Some(urgent));
}

#[test]
fn held_lanes_that_are_opened_before_every_claim_starve_no_lower_priority() {
    let held = [0, 1].map(|job_type| Lane { has_tenants: true, ..lane("q", job_type, 5) });
    let (mut lanes, mut served) = (Lanes::new(Ranking::new(1).into(), 0), 0);
    poll(&mut lanes, held.into_iter().chain([lane("q", 0, 0)]));
    for _ in 0..32 {
        lanes.reopen();
        match lanes.plan(PoolKind::Threads, 1, 8) {
            plan if plan.slices[0].lane.has_tenants => lanes.hold(&plan, Duration::ZERO),
            _ => served += claim_one(&mut lanes, false).iter().count(),
        }
    }
    assert_eq!(served, 10);
}

proptest! {
    #![proptest_config(crate::testing::seeded(300))]

    #[test]
    fn every_job_is_taken_once_and_in_order_within_its_queue(
        jobs in prop::collection::vec((0..5_u8, 0..3_u8, -1..3_i32), 0..40),
        batch in 1..9_usize,
    ) {
        let order = drain(&jobs, batch).concat();
        for (place, &earlier) in order.iter().enumerate() {
            for &later in order[place + 1..].iter().filter(|&&later| jobs[later].0 == jobs[earlier].0) {
                prop_assert!(jobs[earlier].2 >= jobs[later].2);
                prop_assert!(jobs[earlier] != jobs[later] || earlier < later);
            }
        }
        prop_assert_eq!(order.len(), jobs.len());
    }
}
