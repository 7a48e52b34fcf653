//! The names of the counters' files.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use shunt_stats::Publisher;

#[test]
fn files_that_are_made_at_the_same_instant_get_names_of_their_own() {
    let folder = std::path::PathBuf::from(format!("/dev/shm/names-{}", std::process::id()));
    let arrivals = AtomicUsize::new(0);
    let end = Instant::now() + Duration::from_secs(2);
    let count_nameless = || {
        let is_nameless = |round: &usize| {
            // Spin, because threads that wake from a sleeping barrier start microseconds apart.
            arrivals.fetch_add(1, SeqCst);
            while arrivals.load(SeqCst) < 2 * round && Instant::now() < end {}
            Publisher::create(Some(&folder)).unwrap().path().is_none()
        };
        (1..).take_while(|&round| round == 1 || Instant::now() < end).filter(is_nameless).count()
    };

    let nameless = std::thread::scope(|scope| {
        let other = scope.spawn(count_nameless);
        count_nameless() + other.join().unwrap()
    });

    std::fs::remove_dir(&folder).unwrap();
    assert_eq!(nameless, 0);
}
