//! Each target on the same random inputs at every run. `scripts/fuzz` searches further.

fn run(target: fn(&[u8]) -> bool, cases: u64, longest: usize) {
    let mut accepted = 0;
    for seed in 0..cases {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = vec![0; random.usize(..longest)];
        random.fill(&mut bytes);
        let outcome = std::panic::catch_unwind(|| target(&bytes));
        accepted += u64::from(outcome.unwrap_or_else(|_| panic!("with seed {seed}")));
    }
    let both_outcomes = cases / 50..=cases - cases / 50;
    assert!(both_outcomes.contains(&accepted), "{accepted} of {cases} inputs were accepted");
}

macro_rules! seeded {
    ($($target:ident: $cases:literal of $longest:literal bytes,)*) => {$(
        #[test]
        fn $target() {
            run(shunt_fuzz::$target, $cases, $longest);
        }
    )*};
}

seeded! {
    completions: 3000 of 2000 bytes,
    frames: 100_000 of 400 bytes,
    handshake: 5000 of 200 bytes,
    local: 300 of 300 bytes,
    meeting: 2000 of 40 bytes,
    rules: 5000 of 200 bytes,
    settings: 3000 of 200 bytes,
    stats: 500 of 400 bytes,
    tcp: 3000 of 3000 bytes,
    watcher: 500 of 100 bytes,
}
