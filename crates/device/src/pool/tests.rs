use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

#[test]
fn every_page_is_resident_on_the_node_asked_for() {
    let arena =
        Arena::new(3 << 20, Placement { huge_pages: true, node: Some(0), untouched: false })
            .unwrap();
    let memory = arena.memory();
    assert_eq!(memory.len(), 4 << 20);

    let mut resident = vec![0; memory.len() / rustix::param::page_size()];
    // SAFETY: the range is mapped, and `resident` has a byte for each page.
    unsafe { libc::mincore(memory.as_ptr().cast(), memory.len(), resident.as_mut_ptr()) };
    assert!(resident.iter().all(|page| page & 1 == 1));

    // A kernel without NUMA has no such file, and no choice to make.
    if let Ok(maps) = std::fs::read_to_string("/proc/self/numa_maps") {
        assert!(maps.contains(&format!("{:x} prefer:0", memory.addr())), "{maps}");
    }
}

#[test]
fn pools_do_not_overlap_or_outgrow_the_arena() {
    let mut arena = Arena::new(1 << 16, Placement::default()).unwrap();
    let (first, second) = (arena.pool(4, 1600).unwrap(), arena.pool(4, 1600).unwrap());
    assert_eq!(second.buffer(0).addr().get(), first.buffer(3).addr().get() + 1600);
    assert_eq!(arena.pool(64, 1600).unwrap_err(), Errno::NOMEM);
    assert_eq!(arena.pool(3, 64).unwrap_err(), Errno::INVAL);
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn runs_in_use_never_overlap_and_all_come_back(
        steps in prop::collection::vec((1usize..512, 0usize..2), 1..200),
    ) {
        let mut pool = Arena::new(1024, Placement::default()).unwrap().pool(16, 64).unwrap();
        (pool.taken, pool.returned) = (u32::MAX - 20, u32::MAX - 20);
        let mut in_use = VecDeque::new();
        for (len, completed) in steps {
            if let Some(run) = pool.take(len) {
                let start = run.addr().get() - pool.buffer(0).addr().get();
                prop_assert!(start + len <= 1024);
                let apart = |&(from, to, _): &(usize, usize, u32)| to <= start || start + len <= from;
                prop_assert!(in_use.iter().all(apart));
                in_use.push_back((start, start + len, pool.mark()));
            } else {
                prop_assert!(!in_use.is_empty(), "half of an idle pool can always be had");
            }
            for (_, _, mark) in in_use.drain(..completed.min(in_use.len())) {
                pool.release_before(mark);
            }
        }
        pool.release_before(pool.mark());
        pool.release_before(pool.mark().wrapping_sub(1));
        prop_assert_eq!(pool.free(), 16);
    }
}
