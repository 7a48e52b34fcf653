//! Ties words of real memory to loom's atomics.
//!
//! Real memory always holds a word's latest value, and loom says which older one a load may see.
//! loom's threads take turns on one real thread, and switch only as one of its operations begins.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt as Real;
use std::panic::Location;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::sync::atomic::AtomicU64;
use loom::thread::ThreadId;

/// A line of Shunt's that asks for an ordering.
pub(crate) type Site = &'static Location<'static>;

type BeforeRead = Rc<dyn Fn(u64)>;

const MOST_WORDS: usize = 48;

thread_local! {
    pub(crate) static RUN: RefCell<Run> = RefCell::default();
    pub(crate) static SITES: RefCell<Sites> = RefCell::default();
}

#[derive(Default)]
pub(crate) struct Sites {
    pub(crate) seen: BTreeSet<Site>,
    pub(crate) weakened: BTreeSet<Site>,
}

/// One execution of a model.
#[derive(Default)]
pub(crate) struct Run {
    /// Whether a word is modelled from its first atomic access on, without being named.
    pub(crate) watches_all: bool,
    /// Where the file that is read with `pread` is mapped, and what to do before each read.
    pub(crate) file: Option<(usize, BeforeRead)>,
    /// Made before any thread starts, since loom takes making one for a plain write.
    spare: Vec<AtomicU64>,
    /// Written before every access and never read. loom looks for a conflict only with a word's
    /// last access, and so would miss a store that a thread's own load has followed.
    turn: Option<Rc<AtomicU64>>,
    /// Each word, and the latest of its values that loom was given.
    words: BTreeMap<usize, (Place, u64)>,
    /// What each thread that has spun last found in each word.
    found: HashMap<(ThreadId, usize), u64>,
    spinning: bool,
}

impl Run {
    pub(crate) fn new() -> Self {
        let spare = (0..MOST_WORDS).map(|_| AtomicU64::new(0)).collect();
        Self { spare, turn: Some(Rc::default()), ..Self::default() }
    }

    pub(crate) fn watch(&mut self, address: usize, width: usize) -> Place {
        let entry = self.words.entry(address).or_insert_with(|| {
            let atomic = Rc::new(self.spare.pop().expect("too many words are modelled"));
            let place = Place { address, width, atomic, first: 0 };
            let first = place.latest();
            (Place { first, ..place }, first)
        });
        entry.0.clone()
    }
}

/// A modelled word. Its atomic holds its value XOR the first one, and so starts at zero.
#[derive(Clone)]
pub(crate) struct Place {
    address: usize,
    width: usize,
    atomic: Rc<AtomicU64>,
    first: u64,
}

impl Place {
    pub(crate) fn modelled<T>(word: *const T) -> Option<Self> {
        let address = word.expose_provenance();
        // After a failure loom is gone, and destructors still run.
        (!std::thread::panicking()).then_some(())?;
        RUN.with_borrow_mut(|run| {
            let wanted = run.watches_all || run.words.contains_key(&address);
            wanted.then(|| run.watch(address, size_of::<T>()))
        })
    }

    #[track_caller]
    pub(crate) fn load(&self, order: Ordering) -> u64 {
        let key = (loom::thread::current().id(), self.address);
        let spinning = RUN.with_borrow_mut(|run| std::mem::take(&mut run.spinning));
        // A relaxed load may always see the same again, so only a spin's first is left to loom.
        if spinning && let Some(found) = RUN.with_borrow(|run| run.found.get(&key).copied()) {
            return found;
        }
        let value = self.atomic.load(begin(order)) ^ self.first;
        if spinning {
            RUN.with_borrow_mut(|run| run.found.insert(key, value));
        }
        value
    }

    #[track_caller]
    pub(crate) fn store(&self, value: u64, order: Ordering) {
        self.atomic.store(value ^ self.first, begin(order));
        self.set_latest(value);
    }

    #[track_caller]
    pub(crate) fn update(
        &self,
        set: Ordering,
        fetch: Ordering,
        mut change: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        let (set, key) = (begin(set), (loom::thread::current().id(), self.address));
        loop {
            let old = self.latest();
            let new = change(old);
            let [from, to] = [old, new.unwrap_or(old)].map(|value| value ^ self.first);
            let order = if new.is_some() { set } else { fetch };
            // Otherwise another thread ran first.
            if self.atomic.compare_exchange(from, to, order, Relaxed).is_ok() {
                self.set_latest(new.unwrap_or(old));
                RUN.with_borrow_mut(|run| {
                    run.found.get_mut(&key).map(|found| *found = self.latest())
                });
                return new.map(|_| old).ok_or(old);
            }
        }
    }

    fn latest(&self) -> u64 {
        let (mut bytes, word) = ([0; 8], self.address as *const u8);
        // SAFETY: a model keeps its words alive, and only one of its threads runs at a time.
        unsafe { word.copy_to(bytes.as_mut_ptr(), self.width) };
        u64::from_le_bytes(bytes)
    }

    pub(crate) fn set_latest(&self, value: u64) {
        // SAFETY: as in `latest`.
        unsafe { (self.address as *mut u8).copy_from(value.to_le_bytes().as_ptr(), self.width) };
        let latest = self.latest();
        RUN.with_borrow_mut(|run| run.words.get_mut(&self.address).map(|word| word.1 = latest));
    }
}

#[track_caller]
pub(crate) fn fence(order: Ordering) {
    if !std::thread::panicking() && RUN.with_borrow(|run| !run.words.is_empty()) {
        match in_force(order) {
            Relaxed => {}
            order => loom::sync::atomic::fence(order),
        }
    }
}

/// loom takes a `SeqCst` access for `AcqRel`. A fence before it makes up the difference, and a
/// little more: it can also cover for a neighbour that has been weakened.
#[track_caller]
fn begin(order: Ordering) -> Ordering {
    let order = in_force(order);
    RUN.with_borrow(|run| run.turn.clone()).inspect(|turn| turn.store(0, Relaxed));
    if order == SeqCst {
        loom::sync::atomic::fence(SeqCst);
    }
    order
}

/// The caller's ordering, unless it is the one being weakened.
#[track_caller]
fn in_force(order: Ordering) -> Ordering {
    report_plain_writes();
    let site = Location::caller();
    if order == Relaxed || !site.file().contains("crates/") {
        return order;
    }
    SITES.with_borrow_mut(|sites| {
        sites.seen.insert(site);
        if sites.weakened.contains(site) { Relaxed } else { order }
    })
}

/// A word that changed behind loom's back was written by the running thread, with `memcpy` or
/// `pwrite`, since its last operation. Such a write has no order, as a relaxed store has none.
pub(crate) fn report_plain_writes() {
    let mut changed = Vec::new();
    RUN.with_borrow_mut(|run| {
        for (place, known) in run.words.values_mut() {
            if std::mem::replace(known, place.latest()) != *known {
                changed.push((place.clone(), *known));
            }
        }
    });
    changed.iter().for_each(|(place, value)| place.atomic.store(value ^ place.first, Relaxed));
}

/// As in `std`.
pub fn spin_loop() {
    RUN.with_borrow_mut(|run| run.spinning = true);
}

/// As in `std`. The kernel's copy has no order within it, so each word is a relaxed load.
#[expect(missing_docs, reason = "they are `std`'s")]
pub trait FileExt {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
}

impl FileExt for File {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let file = RUN.with_borrow(|run| run.file.clone());
        file.iter().for_each(|(_, before_read)| before_read(offset));
        Real::read_exact_at(self, bytes, offset)?;
        let Some((base, _)) = file else { return Ok(()) };
        let start = base + offset as usize;
        let places: Vec<Place> = RUN.with_borrow(|run| {
            run.words.range(start..start + bytes.len()).map(|(_, word)| word.0.clone()).collect()
        });
        for place in places {
            let value = place.load(Relaxed).to_le_bytes();
            bytes[place.address - start..][..place.width].copy_from_slice(&value[..place.width]);
        }
        Ok(())
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        Real::write_all_at(self, bytes, offset).map(|()| report_plain_writes())
    }
}
