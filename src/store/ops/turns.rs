//! Claims that give tenants their turns and hold them to their limits.
//!
//! A scan finds the next tenants without locking anything, and [`Rotation`] shares the claim among them. The scan reads
//! no more than a turn's jobs of each tenant, so a backlog costs it nothing, whether or not a limit holds that back.
//! PostgreSQL's `scan_tenants` and `claim_turns` functions take the same steps as the portable SQL here.

use std::collections::HashMap;

use diesel::QueryResult;

use crate::job::TenantName;
use crate::model::{
    Candidate, Claim, ClaimRequest, ClaimedJob, Lane, LockToken, Pick, Position, Rotation, Scan, Shares,
    Slice, State, Stretch, Turn, name_after, quantum,
};
use crate::store::conn::Conn;
use crate::store::ops::acquire;
use crate::store::rows::{lanes, read};
use crate::store::rules::tenants::TenantGate;
use crate::store::sql::values;

/// A claim passes over no more tenants than this that are held back, because other claims may be waiting for its port.
const MOST_HELD_BACK: usize = 1000;
/// For how many tenants a claim looks further, when other transactions hold the jobs that its scan has found.
const MOST_RETRIED: usize = 8;

/// Claims from a lane that has tenants, or from lanes of a port's queue that have none. It runs in a transaction.
pub(super) fn claim(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    mut gate: TenantGate<'_>,
) -> QueryResult<Claim> {
    if !request.slices[0].lane.has_tenants {
        return claim_without_tenants(conn, request, gate);
    }
    let mut rotation = request.rotation.clone();
    let usual_limit = gate.usual_limits().max_sessions.map_or(usize::MAX, |most| most as usize);
    let quantum = quantum(request.most).min(usual_limit);
    let (mut turns, is_whole_ring) = find_turns(conn, request, quantum, &mut gate)?;
    let has_room_left = rotation.share(&mut turns, request.most, quantum, is_whole_ring);
    let (claim, locked) = lock(conn, request, &turns, &mut rotation)?;
    let held_for = gate.admit(conn, &turns, &locked)?;
    let is_dry = rotation.has_come_to_rest(claim.jobs.len())
        || is_whole_ring && (has_room_left || claim.jobs.is_empty());
    Ok(Claim { held_for: held_for.filter(|_| is_dry), rotation: Some((rotation, is_dry)), ..claim })
}

/// The jobs without a tenant count as one tenant's, so a port's limits for each tenant bind them too.
fn claim_without_tenants(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    mut gate: TenantGate<'_>,
) -> QueryResult<Claim> {
    let mut turn = [Turn { may_have_more: true, ..Turn::new(TenantName::NONE) }];
    gate.look_up(conn, &mut turn)?;
    let most = request.most.min(turn[0].allowed);
    let claim = match most {
        0 => Claim::default(),
        _ => acquire::claim_in_order(conn, &ClaimRequest { most, ..request.clone() })?,
    };
    turn[0].share = claim.jobs.len();
    Ok(Claim { held_for: gate.admit(conn, &turn, &[claim.jobs.len()])?, allowance: Some(Ok(most)), ..claim })
}

/// Finds enough turns to fill the claim, in the ring's order, and says whether they are all that there are.
fn find_turns(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    quantum: usize,
    gate: &mut TenantGate<'_>,
) -> QueryResult<(Vec<Turn>, bool)> {
    let rotation = &request.rotation;
    let mut scan = Scan { stretches: rotation.ring(request.slices[0].from), quantum, most: request.most };
    let mut without_tenant =
        rotation.without_tenant.map(|_| Turn { may_have_more: true, ..Turn::new(TenantName::NONE) });
    let (mut turns, mut supply, mut held_back) = (Vec::new(), 0, 0);
    loop {
        let (mut found, is_at_end) = next_turns(conn, request, &mut scan)?;
        let is_first = !rotation.is_past_the_end(&TenantName::NONE);
        let place = found.partition_point(|turn| !is_first && !rotation.is_past_the_end(&turn.tenant));
        if let Some(turn) = without_tenant.take_if(|_| is_at_end || place < found.len()) {
            found.insert(place, turn);
        }
        gate.look_up(conn, &mut found)?;
        supply += found.iter().map(|turn| turn.supply().min(quantum * turn.weight)).sum::<usize>();
        held_back += found.iter().filter(|turn| turn.allowed == 0).count();
        turns.append(&mut found);
        if is_at_end || supply >= request.most || held_back >= MOST_HELD_BACK {
            return Ok((turns, is_at_end));
        }
        // Where many tenants are held back, each scan goes further, or a small claim would need one for each of them.
        scan.most = request.most - supply + held_back * quantum;
    }
}

/// Makes a scan and moves it on. It says whether that has reached its end.
fn next_turns(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    scan: &mut Scan,
) -> QueryResult<(Vec<Turn>, bool)> {
    let candidates = conn
        .fast_path(|backend, conn| backend.scan_tenants(conn, request, scan))
        .unwrap_or_else(|| scan_tenants(conn, request, scan))?;
    let (mut turns, last_stretch) = (Vec::<Turn>::new(), candidates.last().map_or(0, |last| last.stretch));
    for Candidate { tenant, position, token, .. } in candidates {
        turns.extend(tenant.map(Turn::new));
        let turn = turns.last_mut().expect("a tenant comes with its first job");
        turn.found.push((position, token));
        turn.may_have_more = turn.found.len() > scan.quantum;
    }
    let is_at_end = turns.iter().map(|turn| turn.found.len().min(scan.quantum)).sum::<usize>() < scan.most;
    if let Some(last) = turns.last_mut().filter(|_| !is_at_end) {
        last.may_have_more = true;
        scan.skip_past(last_stretch, &last.tenant);
    }
    Ok((turns, is_at_end))
}

/// Reads a page at a time. A page takes in several tenants that have few jobs, and the next skips the rest of one that
/// has many.
fn scan_tenants(conn: &mut Conn<'_>, request: &ClaimRequest, scan: &Scan) -> QueryResult<Vec<Candidate>> {
    let (mut found, mut wanted) = (Vec::new(), scan.most);
    for (index, mut stretch) in scan.stretches.iter().cloned().enumerate() {
        let (mut latest, mut of_latest) = (TenantName::NONE, 0);
        loop {
            let page = read_page(conn, request, &stretch, scan.quantum + 1)?;
            let (is_full, mut is_cut) = (page.len() > scan.quantum, false);
            for (tenant, position, token) in page {
                let tenant = Some(tenant).filter(|tenant| *tenant != latest);
                of_latest = if tenant.is_some() { 1 } else { of_latest + 1 };
                latest = tenant.clone().unwrap_or(latest);
                found.push(Candidate { tenant, stretch: index, position, token });
                (stretch.from, is_cut) = (position.next(), of_latest > scan.quantum);
                wanted -= usize::from(!is_cut);
                match () {
                    () if wanted == 0 => return Ok(found),
                    () if is_cut => break,
                    () => {}
                }
            }
            match () {
                () if is_cut => (stretch.first, stretch.from) = (name_after(&latest), Position::START),
                () if is_full => stretch.first = latest.to_string(),
                () => break,
            }
        }
    }
    Ok(found)
}

/// No free job was due before the lane's head at the last poll. Saying so spares a look at the rows of finished jobs.
fn read_page(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    Stretch { first, from, before }: &Stretch,
    most: usize,
) -> QueryResult<Vec<(TenantName, Position, LockToken)>> {
    let (Slice { lane, from: head, .. }, first) = (&request.slices[0], first.as_str());
    let select = conn.sql("SELECT due_at, seq, tenant, id, seq AS same_seq, lock_version", []);
    let sql = lanes::in_lane(select, "{by_tenant}", State::TenantAsync, lane)
        .push(" AND tenant >= ? AND tenant < ? AND due_at >= ?", values![first, before.as_str(), head.due_at])
        .push(
            " AND (tenant > ? OR due_at > ? OR (due_at = ? AND seq >= ?))",
            values![first, from.due_at, from.due_at, from.seq],
        )
        .push(" AND {is_free}", values![request.expired_by, request.spared_owner(conn.scope.instance)])
        .push(" ORDER BY tenant, due_at, seq LIMIT ?", values![most]);
    conn.rows(sql, |row| Ok((TenantName::stored(row.text(2)), read::position(row)?, read::token(row, 3)?)))
}

/// Locks each turn's share and moves the cursors. It also returns how many jobs each turn has got.
fn lock(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    turns: &[Turn],
    rotation: &mut Rotation,
) -> QueryResult<(Claim, Vec<usize>)> {
    let (mut jobs, mut shares) = (Vec::new(), Shares::default());
    for turn @ Turn { tenant, found, share, .. } in turns.iter().filter(|turn| turn.share > 0) {
        match found.get(..*share) {
            _ if *tenant == TenantName::NONE => {
                jobs = lock_without_tenant(conn, request, turn.share, rotation)?
            }
            Some(enough) => shares.found.extend(enough.iter().map(|&(_, token)| (tenant, token))),
            None => shares.first_free.push((tenant, found[0].0, *share)),
        }
    }
    jobs.extend(lock_shares(conn, request, &shares)?);

    // A job that the scan has found may be held by another transaction for long, and must not hold up its tenant's others.
    let mut reached = reached_in(turns, &jobs);
    let unmet = turns.iter().zip(&reached).filter_map(|(turn, &(locked, _))| {
        let (last_tried, _) = turn.found.get(turn.share.checked_sub(1)?)?;
        let has_more = turn.may_have_more || turn.found.len() > turn.share;
        (has_more && locked < turn.share).then(|| (&turn.tenant, last_tried.next(), turn.share - locked))
    });
    let retried = Shares { first_free: unmet.take(MOST_RETRIED).collect(), ..Shares::default() };
    if !retried.first_free.is_empty() {
        jobs.extend(lock_shares(conn, request, &retried)?);
        reached = reached_in(turns, &jobs);
    }
    for (turn, &(locked, next)) in turns.iter().zip(&reached) {
        if turn.may_have_more && locked > 0 && turn.tenant != TenantName::NONE {
            rotation.advance(&turn.tenant, locked, next);
        }
    }
    Ok((Claim { jobs, ..Claim::default() }, reached.into_iter().map(|(locked, _)| locked).collect()))
}

/// For each turn, how many of these jobs are its tenant's, and the position behind them.
fn reached_in(turns: &[Turn], jobs: &[ClaimedJob]) -> Vec<(usize, Position)> {
    let mut reached = HashMap::with_capacity(turns.len());
    for job in jobs {
        let (count, next) =
            reached.entry(job.tenant.as_ref().map_or("", TenantName::as_str)).or_insert((0, Position::START));
        (*count, *next) = (*count + 1, job.position().next().max(*next));
    }
    turns
        .iter()
        .map(|turn| reached.get(turn.tenant.as_str()).copied().unwrap_or((0, Position::START)))
        .collect()
}

fn lock_without_tenant(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    most: usize,
    rotation: &mut Rotation,
) -> QueryResult<Vec<ClaimedJob>> {
    let lane = Lane { has_tenants: false, ..Lane::clone(&request.slices[0].lane) }.into();
    let from = rotation.without_tenant.expect("it has a turn");
    let slices = vec![Slice { lane, from, limit: most, may_skip: false }];
    let jobs = acquire::claim_in_order(conn, &ClaimRequest { slices, most, ..request.clone() })?.jobs;
    rotation.without_tenant =
        jobs.iter().map(|job| job.position().next()).max().filter(|_| jobs.len() == most);
    Ok(jobs)
}

fn lock_shares<'s>(
    conn: &mut Conn<'s>,
    request: &ClaimRequest,
    shares: &Shares<'_>,
) -> QueryResult<Vec<ClaimedJob>> {
    if shares.found.is_empty() && shares.first_free.is_empty() {
        return Ok(Vec::new());
    }
    if let Some(jobs) = conn.fast_path(|backend, conn| backend.claim_turns(conn, request, shares)) {
        return jobs;
    }
    let in_lane = Pick { request, index: 0, slice: &request.slices[0], tenant: None, limit: 0 };
    let tokens: Vec<_> = shares.found.iter().map(|&(_, token)| token).collect();
    let select = |conn: &Conn<'s>| {
        in_lane.among_free_jobs(in_lane.columns(conn.sql("SELECT ", [])), "{by_key}", conn.scope.instance)
    };
    let held = conn.rows_of(&tokens, select, " {skip_locked}", acquire::read_claimed)?;
    // A job with another version may have been replaced by another tenant's.
    let tenants: HashMap<_, _> =
        shares.found.iter().map(|&(tenant, it)| ((it.id, it.version), tenant)).collect();
    let of = |tenant: &TenantName, job| ClaimedJob { tenant: Some(tenant.clone()), ..job };
    let as_found = |job: ClaimedJob| Some(of(tenants.get(&(job.token.id, job.token.version))?, job));
    let mut jobs: Vec<_> = held.into_iter().filter_map(as_found).collect();
    for &(tenant, from, limit) in &shares.first_free {
        let slice = &Slice { from, ..request.slices[0].clone() };
        let picked = acquire::pick(conn, &Pick { slice, tenant: Some(tenant), limit, ..in_lane })?;
        jobs.extend(picked.into_iter().map(|job| of(tenant, job)));
    }
    Ok(acquire::lock_picked(conn, request, jobs)?.jobs)
}
