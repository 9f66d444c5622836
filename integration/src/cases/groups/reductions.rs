//! The reductions beyond sums, products, minima and maxima of plain numbers.

use fabric_async::ErrorKind;
use fabric_async::job::{Group, Located, Reduction};
use futures::future::join_all;
use half::{bf16, f16};

use super::{LARGE, assert_fails, exercise};
use crate::harness::{Outcome, Row, cases, on_each};

cases! {
    |row| row.provider == "local" => [
        bits_and_truth_values,
        halves_are_summed_as_f32_and_averages_count_their_terms,
        extremes_tell_where_they_are,
        a_users_function_combines_any_plain_type,
        a_function_that_panics_fails_the_group,
        a_reduction_that_does_not_suit_is_refused,
    ],
}

async fn on_ranks<F>(row: Row, size: usize, work: impl Fn(Group) -> F) -> Outcome
where
    F: Future<Output = Outcome> + Send + 'static,
{
    on_each(&row.group(size).await?, work).await.map(drop)
}

async fn bits_and_truth_values(row: Row) -> Outcome {
    use Reduction::{All, Any, BitAnd, BitOr, BitXor, Parity};
    on_ranks(row, 3, async |group| {
        for (reduction, expected) in [
            (BitAnd, [8, 0, 0]),
            (BitOr, [15, 6, 0]),
            (BitXor, [15, 6, 0]),
            (All, [1, 0, 0]),
            (Any, [1, 1, 0]),
            (Parity, [1, 0, 0]),
        ] {
            let mut own = [8_u8 | 1 << group.rank(), 2 * group.rank() as u8, 0];
            group.all_reduce(&mut own, reduction).await?;
            assert_eq!(own, expected, "{reduction:?}");
        }
        // A single term is a truth value too.
        let mut own = [9];
        group.scan(&mut own, All).await?;
        assert_eq!(own, [1]);
        Ok(())
    })
    .await
}

async fn halves_are_summed_as_f32_and_averages_count_their_terms(row: Row) -> Outcome {
    on_ranks(row, 5, async |group| {
        let is_first = group.rank() == 0;
        for count in [5, 5 * LARGE] {
            // In their own precision, each 1 would be rounded away.
            let mut own = vec![bf16::from_f32(if is_first { 256.0 } else { 1.0 }); count];
            group.all_reduce(&mut own, Reduction::Sum).await?;
            assert!(own == vec![bf16::from_f32(260.0); count]);
            // Their sum is beyond an f16.
            let (own, mut share) = (vec![f16::MAX; count], vec![f16::ZERO; count / 5]);
            group
                .reduce_scatter_into(&own, &mut share, Reduction::Average)
                .await?;
            assert!(share == own[..count / 5]);
        }
        let mut own = [group.rank() as f64];
        group.scan(&mut own, Reduction::Average).await?;
        assert_eq!(own, [group.rank() as f64 / 2.0]);
        Ok(())
    })
    .await
}

async fn extremes_tell_where_they_are(row: Row) -> Outcome {
    on_ranks(row, 4, async |group| {
        let rank = group.rank();
        let own = [[3.0_f32, 1.0, 1.0, 7.0], [0.0, 1.0, f32::NAN, 2.0]]
            .map(|values| Located::new(values[rank], rank as u64));
        for (reduction, expected) in [(Reduction::Min, (1.0, 1)), (Reduction::Max, (7.0, 3))] {
            let mut best = own;
            group.all_reduce(&mut best, reduction).await?;
            assert_eq!((best[0].value(), best[0].index()), expected);
            assert!(best[1].value().is_nan() && best[1].index() == 2);
        }
        Ok(())
    })
    .await
}

async fn a_users_function_combines_any_plain_type(row: Row) -> Outcome {
    on_ranks(row, 3, async |group| {
        // Three bytes do not divide a segment.
        let combine =
            |a: [u8; 3], b: [u8; 3]| [a[0].saturating_add(b[0]), a[1].min(b[1]), a[2] | b[2]];
        for count in [3, 9 * LARGE] {
            let mut own = vec![[100, 5 + group.rank() as u8, 1 << group.rank()]; count];
            let share = group.reduce_scatter(&own, combine).await?;
            group.all_reduce(&mut own, combine).await?;
            assert!(own == vec![[255, 5, 7]; count] && share == own[..count / 3]);
        }
        Ok(())
    })
    .await
}

async fn a_function_that_panics_fails_the_group(row: Row) -> Outcome {
    let ranks = row.group(3).await?;
    let fail = |_: u8, _: u8| -> u8 { std::panic::resume_unwind(Box::new(())) };
    let call = async |group: &Group| group.all_reduce(&mut [1], fail).await;
    for outcome in join_all(ranks.iter().map(call)).await {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("reduction has panicked"), "{error}");
    }
    Ok(())
}

async fn a_reduction_that_does_not_suit_is_refused(row: Row) -> Outcome {
    on_ranks(row, 2, async |group| {
        let refused = group.all_reduce(&mut [1_u32], Reduction::Average).await;
        assert_fails(
            refused,
            ErrorKind::InvalidInput,
            "Average cannot combine u32",
        );
        let refused = group.scan(&mut [1_f32], Reduction::BitOr).await;
        assert_fails(refused, ErrorKind::InvalidInput, "BitOr cannot combine f32");
        exercise(&group, 1).await
    })
    .await
}
