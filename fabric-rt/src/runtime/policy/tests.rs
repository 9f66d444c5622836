use super::BurstEnd::{OutOfTime, Ready};
use super::*;

const WINDOW: Duration = Duration::from_micros(90);

/// A policy, and a clock that moves only while somebody spins.
struct Scene {
    policy: SpinPolicy,
    now: Instant,
}

impl Scene {
    fn new(policy: Policy) -> Self {
        let (policy, now) = (SpinPolicy::new(policy, WINDOW), Instant::now());
        Self { policy, now }
    }

    /// One poll, whose burst ends as given.
    fn poll(&mut self, spin: &mut Spin, end: BurstEnd, last_find: usize) -> Next {
        let grant = match self
            .policy
            .begin(spin, Pace::Eager, self.now, Duration::ZERO)
        {
            Ok(grant) => grant,
            Err(next) => return next,
        };
        self.now += BURST;
        (self.policy).end(spin, grant, Burst { end, last_find }, Some(self.now))
    }

    /// A whole wait for which nothing comes. It gives the time that was spent on it.
    fn wait_in_vain(&mut self) -> Duration {
        let (mut spin, start) = (Spin::NotYet, self.now);
        while matches!(
            self.poll(&mut spin, OutOfTime, 0),
            Next::Yield | Next::GiveWay
        ) {}
        assert!(!self.policy.may_spin(spin, Pace::Eager) && !self.policy.is_token_held());
        self.now - start
    }
}

#[test]
fn spins_that_end_empty_become_rare_until_they_pay_again() {
    let mut scene = Scene::new(Policy::Adaptive);
    assert!((WINDOW..=WINDOW + 2 * BURST).contains(&scene.wait_in_vain()));
    let spins = (0..1000).filter(|_| !scene.wait_in_vain().is_zero());
    assert!((9..13).contains(&spins.count()));

    let mut spin = Spin::NotYet;
    while scene.poll(&mut spin, Ready, 2) != Next::Ready {
        spin = Spin::NotYet;
    }
    scene.policy.leave(spin);
    assert!(!scene.policy.is_spinning_worthwhile());
    for _ in 0..20 {
        let mut spin = Spin::NotYet;
        assert_eq!(scene.poll(&mut spin, Ready, 2), Next::Ready);
        scene.policy.leave(spin);
    }
    assert!(scene.policy.is_spinning_worthwhile());
    assert!(!scene.wait_in_vain().is_zero() && !scene.wait_in_vain().is_zero());
}

#[test]
fn a_busy_domain_always_spins_and_a_sleeping_one_never() {
    let mut scene = Scene::new(Policy::Busy);
    assert!((0..100).all(|_| !scene.wait_in_vain().is_zero()));
    let sleeping = Scene::new(Policy::Sleeping).policy;
    assert!(!sleeping.may_spin(Spin::NotYet, Pace::Eager) && !sleeping.allows_fast_poll(true));
}

#[test]
fn one_waiter_has_the_token_until_it_leaves_or_its_time_is_up() {
    let mut scene = Scene::new(Policy::Adaptive);
    let [mut first, mut second, mut third] = [Spin::NotYet; 3];
    assert_eq!(scene.poll(&mut first, OutOfTime, 0), Next::Yield);
    assert_eq!(scene.poll(&mut second, OutOfTime, 0), Next::Park);
    assert!(!scene.policy.leave(second) && scene.policy.leave(first));
    assert_ne!(scene.poll(&mut second, OutOfTime, 0), Next::Park);

    assert_eq!(scene.poll(&mut third, OutOfTime, 0), Next::Park);
    scene.now += WINDOW;
    assert_ne!(scene.poll(&mut third, OutOfTime, 0), Next::Park);
    assert!(!scene.policy.leave(second));
    scene.policy.thread_resumes(scene.now + WINDOW);
    assert!(!scene.policy.is_token_held());
}

#[test]
fn time_that_other_tasks_take_is_not_part_of_the_window() {
    let (mut scene, mut spin) = (Scene::new(Policy::Adaptive), Spin::NotYet);
    scene.poll(&mut spin, OutOfTime, 0);
    scene.now += 100 * WINDOW;
    assert_eq!(scene.poll(&mut spin, OutOfTime, 0), Next::GiveWay);
}

#[test]
fn only_a_few_fast_polls_follow_each_taking_of_the_token() {
    let (mut scene, mut spin) = (Scene::new(Policy::Adaptive), Spin::NotYet);
    assert!(!scene.policy.allows_fast_poll(false));
    scene.poll(&mut spin, Ready, 2);
    scene.policy.leave(spin);
    let (end, last_find) = (Ready, 2);
    let allowed = (0..100).filter(|_| {
        let is_allowed = scene.policy.allows_fast_poll(false);
        scene.policy.end_fast_poll(Burst { end, last_find }, false);
        is_allowed
    });
    assert_eq!(allowed.count(), FAST_POLLS.into());
}

#[test]
fn the_progress_thread_earns_its_spins_too() {
    let (mut thread, now) = (ThreadSpin::new(Policy::Adaptive, WINDOW), Instant::now());
    let mut spin_in_vain = || {
        thread.begin(now, true);
        assert!(!thread.goes_on(now + WINDOW));
        thread.stop().then(|| thread.judge(false)).is_some()
    };
    assert_eq!(
        [(); 5].map(|()| spin_in_vain()),
        [true, true, false, true, false]
    );
}
