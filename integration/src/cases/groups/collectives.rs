//! What the collectives give, on every provider.

use super::exercise;
use crate::harness::{Outcome, Row, cases, grouped, on_each};

cases! {
    grouped => [groups_of_1_2_and_3, a_group_of_7],
}

/// Elements of eight bytes: none, and some for each of the three ways in which data moves.
const COUNTS: [usize; 6] = [0, 1, 1024, 1025, 32_769, 120_001];

async fn exercise_all(row: Row, size: usize) -> Outcome {
    let ranks = row.group(size).await?;
    on_each(&ranks, |group| async move {
        for count in COUNTS {
            exercise(&group, count).await?;
        }
        Ok(group.leave().await?)
    })
    .await?;
    Ok(())
}

async fn groups_of_1_2_and_3(row: Row) -> Outcome {
    for size in 1..=3 {
        exercise_all(row, size).await?;
    }
    Ok(())
}

async fn a_group_of_7(row: Row) -> Outcome {
    exercise_all(row, 7).await
}
