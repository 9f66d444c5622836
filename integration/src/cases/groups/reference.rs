//! Every collective beside a serial computation of its result, with generated shapes.

use anyhow::ensure;
use fabric_async::job::{Group, Reduction};

use crate::harness::{Outcome, Row, cases, grouped, on_each};

cases! {
    grouped => [three_ranks_match_a_serial_run],
    |row| row.provider == "local" => [
        from_1_to_17_ranks_match_a_serial_run,
        a_group_of_64_matches_a_serial_run,
    ],
}

/// The most elements that a rank has: for the opening exchange, for one message, and for several.
pub(super) const SCALES: [usize; 3] = [8, 3000, 70_000];

async fn three_ranks_match_a_serial_run(row: Row) -> Outcome {
    compare_all(row, 3, &SCALES).await
}

async fn from_1_to_17_ranks_match_a_serial_run(row: Row) -> Outcome {
    for size in 1..=17 {
        let is_thorough = [1, 2, 5, 8].contains(&size);
        compare_all(row, size, &SCALES[..2 + usize::from(is_thorough)]).await?;
    }
    Ok(())
}

async fn a_group_of_64_matches_a_serial_run(row: Row) -> Outcome {
    compare_all(row, 64, &SCALES[..2]).await
}

async fn compare_all(row: Row, size: usize, scales: &'static [usize]) -> Outcome {
    let compared = |group: Group| async move {
        for &scale in [0].iter().chain(scales) {
            compare(&group, scale).await?;
        }
        Ok(group.leave().await?)
    };
    on_each(&row.group(size).await?, compared).await.map(drop)
}

/// Each element differs with its rank and its position.
fn data(rank: usize, count: usize) -> Vec<u64> {
    Vec::from_iter((0..count).map(|at| element(rank, at)))
}

fn element(rank: usize, at: usize) -> u64 {
    (at as u64 + 1)
        .wrapping_mul(0x9E37_79B9_7F4A_7C15)
        .rotate_left(rank as u32)
}

/// The sums over the first `ranks`.
fn sums(ranks: usize, count: usize) -> Vec<u64> {
    let sum = |at| {
        (0..ranks)
            .map(|rank| element(rank, at))
            .fold(0, u64::wrapping_add)
    };
    (0..count).map(sum).collect()
}

/// Every rank generates the same shapes.
pub(super) async fn compare(group: &Group, scale: usize) -> Outcome {
    let (rank, size) = (group.rank(), group.size());
    let mut random = fastrand::Rng::with_seed((scale * 100 + size) as u64);
    let each = random.usize(scale * 3 / 4..=scale).div_ceil(size);
    let (count, root) = (each * size, random.usize(..size));
    let mut uneven =
        || Vec::from_iter((0..size).map(|_| random.usize(..=3 * each).saturating_sub(each)));
    let (counts, table) = (uneven(), Vec::from_iter((0..size).map(|_| uneven())));
    let (own, all_sums, is_root) = (data(rank, count), sums(size, count), rank == root);
    let share = rank * each..(rank + 1) * each;
    let by_rank = |part: &dyn Fn(usize) -> Vec<u64>| Vec::from_iter((0..size).map(part));
    let gathered = by_rank(&|from| data(from, each)).concat();
    let column = by_rank(&|from| share.clone().map(|at| element(from, at)).collect()).concat();
    let ragged = by_rank(&|from| data(from, counts[from]));
    let outgoing = by_rank(&|to| data(rank + 2 * to, table[rank][to]));
    let incoming = by_rank(&|from| data(from + 2 * rank, table[from][rank]));
    let check = |name: &str, is_right: bool| {
        ensure!(
            is_right,
            "{name} on rank {rank} of {size}, at the scale {scale}"
        );
        Ok(())
    };

    let mut result = own.clone();
    group.broadcast(&mut result, root).await?;
    check("broadcast", result == data(root, count))?;
    result.copy_from_slice(&own);
    group.all_reduce(&mut result, Reduction::Sum).await?;
    check("all_reduce", result == all_sums)?;
    result.copy_from_slice(&own);
    group.scan(&mut result, Reduction::Sum).await?;
    check("scan", result == sums(rank + 1, count))?;
    let before = group.exclusive_scan(&own, Reduction::Sum).await?;
    check(
        "exclusive_scan",
        before == (rank > 0).then(|| sums(rank, count)),
    )?;
    let reduced = group.reduce(&own, Reduction::Sum, root).await?;
    check("reduce", reduced.as_ref() == is_root.then_some(&all_sums))?;

    let reduced = group.reduce_scatter(&own, Reduction::Sum).await?;
    check("reduce_scatter", reduced == all_sums[share.clone()])?;
    group
        .reduce_scatter_into(&own, &mut result[..each], Reduction::Sum)
        .await?;
    check("reduce_scatter_into", result[..each] == reduced)?;
    let (start, total) = (counts[..rank].iter().sum(), counts.iter().sum());
    let reduced = group
        .reduce_scatter_uneven(&data(rank, total), &counts, Reduction::Sum)
        .await?;
    check(
        "reduce_scatter_uneven",
        reduced == sums(size, start + counts[rank])[start..],
    )?;

    check(
        "all_gather",
        group.all_gather(&own[..each]).await? == gathered,
    )?;
    group.all_gather_into(&own[..each], &mut result).await?;
    check("all_gather_into", result == gathered)?;
    let all = group.gather(&own[..each], root).await?;
    check("gather", all == is_root.then_some(gathered))?;
    check(
        "scatter",
        group.scatter(&own, root).await? == data(root, count)[share.clone()],
    )?;
    check("all_to_all", group.all_to_all(&own).await? == column)?;
    group.all_to_all_into(&own, &mut result).await?;
    check("all_to_all_into", result == column)?;

    check(
        "all_gather_uneven",
        group.all_gather_uneven(&ragged[rank]).await? == ragged,
    )?;
    let all = group.gather_uneven(&ragged[rank], root).await?;
    check("gather_uneven", all.as_ref() == is_root.then_some(&ragged))?;
    let given = if is_root { &ragged[..] } else { &[] };
    check(
        "scatter_uneven",
        group.scatter_uneven(given, root).await? == ragged[rank],
    )?;
    check(
        "all_to_all_uneven",
        group.all_to_all_uneven(&outgoing).await? == incoming,
    )?;

    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let came = group
        .send_recv(next, previous, 0, &own, &mut result)
        .await?;
    check(
        "send_recv",
        came == count && result == data(previous, count),
    )
}
