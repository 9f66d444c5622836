//! The schedule by itself, under orders of events and deaths that real runs seldom meet.

#[path = "../../../examples/param_server/schedule.rs"]
mod subject;

use self::subject::{Mode, Schedule, Task};

const BATCH: u64 = 5;

/// Plays one run to its end, and gives the images of each update.
fn play(mode: Mode, steps: u64, winds_down: bool, random: &mut fastrand::Rng) -> Vec<Vec<u64>> {
    let workers = random.usize(1..8);
    let mut schedule = Schedule::new(mode, workers, BATCH, 10..10 + steps);
    // Each worker's task, and whether its gradient has landed.
    let mut tasks: Vec<Option<(Task, bool)>> = vec![None; workers];
    let mut updates = Vec::new();
    for _ in 0..100_000 {
        while let Some(update) = schedule.next_update() {
            let mut images = Vec::new();
            for &worker in &update.workers {
                let (task, has_landed) = tasks[worker].take().unwrap();
                assert!(has_landed, "a gradient is used before it has landed");
                images.extend(task.positions);
            }
            let is_read = |(task, _): &(Task, _)| task.weights.slot == update.result.slot;
            assert!(
                !tasks.iter().flatten().any(is_read),
                "a slot is overwritten"
            );
            updates.push(images);
            assert!(update.result.slot < workers);
            assert_eq!(update.result.step, 10 + updates.len() as u64);
        }
        // A synchronous step that lost a share is taken back.
        if mode == Mode::Sync && !(0..workers).any(|worker| schedule.owes_gradient(worker)) {
            tasks.fill(None);
        }
        if schedule.is_over() {
            assert!(tasks.iter().all(Option::is_none));
            return updates;
        }
        for (worker, task) in schedule.assign() {
            assert_eq!(task.weights.step, schedule.latest().step);
            assert!(!task.positions.is_empty());
            assert!(tasks[worker].replace((task, false)).is_none());
        }

        let worker = random.usize(..workers);
        match (random.u8(..60), &mut tasks[worker]) {
            (0, task) if schedule.survivors() > 1 => {
                *task = None;
                schedule.died(worker);
                // What it wrote can still land.
                schedule.landed(worker);
            }
            (1, _) if winds_down => schedule.wind_down(),
            (_, Some((_, has_landed @ false))) => {
                *has_landed = true;
                schedule.landed(worker);
            }
            _ => {}
        }
    }
    panic!("the schedule is stuck");
}

#[test]
fn every_batch_is_applied_whole_and_once_whoever_dies() {
    let batch = |step| Vec::from_iter(step * BATCH..(step + 1) * BATCH);
    let batches: Vec<_> = (10..30).map(batch).collect();
    for seed in 0..100 {
        let random = &mut fastrand::Rng::with_seed(seed);
        assert_eq!(play(Mode::Sync, 20, false, random), batches, "seed {seed}");
        let mut updates = play(Mode::Async, 20, false, random);
        updates.sort();
        assert_eq!(updates, batches, "seed {seed}");
    }
}

#[test]
fn winding_down_ends_an_endless_run() {
    for (seed, mode) in (0..100).zip([Mode::Sync, Mode::Async].into_iter().cycle()) {
        let updates = play(mode, 1 << 32, true, &mut fastrand::Rng::with_seed(seed));
        assert!(updates.iter().all(|images| images.len() as u64 == BATCH));
    }
}
