//! A socket's unread datagrams, in a file that any of its holders under Shunt can take them from.
//!
//! The file is named for the socket, so a forked child, a new program and a process that is passed
//! the socket all find it. It never changes but for the position of the next record, which a reader
//! advances atomically. Whoever takes the last record removes it. A process that has it mapped holds
//! a lock on it, and one that nobody has is removed once its socket is gone.
//!
//! A forked child inherits the mapping, since it may lose its way to the file. Where no file can be
//! made, there is only the mapping.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{self, Access, AtFlags, CWD, FlockOperation, Mode, OFlags};
use rustix::process::{Resource, geteuid, getrlimit};
use shunt_sys::{Errno, Mapping, Result, Transient, file, realtime_nanos};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::overlap::Note;
use super::queue::{Arrival, Queue};
use super::table::bound_sockets;
use crate::kernel::namespace_of;

/// "shuntdg" and the format's version. A release ignores what another has parked.
const MAGIC: u64 = u64::from_be_bytes(*b"shuntdg1");
/// Nobody here can tell whether a socket in another namespace lives, so its file gets this long.
const FOREIGN_LIFE_SECONDS: u64 = 3600;

/// How long a holder may keep the others from the kernel's queue, in nanoseconds.
const LONGEST_LOOK: u64 = 1_000_000_000;

/// The start of a file. Notes follow it, and then records.
#[derive(Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    /// The offset of the first record that nobody has taken.
    next: u64,
    /// Not 0 once the name is gone. It may be another file's by now.
    removed: u64,
    /// When a process began to look at the front of the kernel's queue, or 0 if none is looking.
    busy_since: u64,
    magic: u64,
    len: u64,
    notes: u64,
    /// The kernel's copies of the notes' datagrams have all arrived by this time.
    copies_until: u64,
}

impl Header {
    fn new(queue: &Queue, notes: &[Note], copies_until: u64) -> Self {
        let next = (size_of::<Self>() + size_of_val(notes)) as u64;
        let len = next + queue.records().map(|records| records.len() as u64).sum::<u64>();
        let notes = notes.len() as u64;
        Self { next, removed: 0, busy_since: 0, magic: MAGIC, len, notes, copies_until }
    }

    /// The contents of the whole file.
    fn parts<'a>(&'a self, notes: &'a [Note], queue: &'a Queue) -> impl Iterator<Item = &'a [u8]> {
        [self.as_bytes(), notes.as_bytes()].into_iter().chain(queue.records())
    }
}

/// One process's view of a file.
#[derive(Debug)]
pub(crate) struct Parked {
    mapping: Mapping,
    path: Option<PathBuf>,
    header: Header,
}

/// This user's folder for such files.
fn folder(stats_dir: &Path) -> PathBuf {
    stats_dir.join(format!("shunt-unread-{}", geteuid().as_raw()))
}

fn path_of(stats_dir: &Path, socket: BorrowedFd<'_>) -> Result<PathBuf> {
    let name = format!("{}-{}", namespace_of(socket)?, fs::fstat(socket)?.st_ino);
    std::path::absolute(folder(stats_dir).join(name)).map_err(|_| Errno::NOENT)
}

/// Anybody could have made a folder of that name, to read the datagrams or to plant some.
fn check_folder(folder: &Path) -> Result<()> {
    let status = fs::lstat(folder)?;
    let is_private = status.st_uid == geteuid().as_raw() && status.st_mode & 0o077 == 0;
    if is_private { Ok(()) } else { Err(Errno::PERM) }
}

fn open(path: &Path, flags: OFlags) -> Result<Transient> {
    check_folder(path.parent().ok_or(Errno::NOENT)?)?;
    let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
    let file = Transient::from(fs::open(path, flags, Mode::RUSR | Mode::WUSR)?);
    // The mapping keeps the lock after the descriptor has closed.
    fs::flock(&file, FlockOperation::NonBlockingLockShared).map(|()| file)
}

fn remove(path: &Path) {
    let _ = fs::unlink(path);
    // The folder stays while it has other files.
    let _ = path.parent().map(fs::rmdir);
}

impl Parked {
    /// Parks the records of `queue`, and the `notes` of datagrams that the kernel may have too.
    pub(super) fn create(
        stats_dir: &Path,
        socket: BorrowedFd<'_>,
        queue: &Queue,
        (notes, copies_until): (&[Note], u64),
    ) -> Result<Self> {
        const ATTEMPTS: usize = 4;
        let path = path_of(stats_dir, socket)?;
        let header = Header::new(queue, notes, copies_until);
        // Writing past the limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < header.len) {
            return Err(Errno::FBIG);
        }
        sweep(stats_dir, namespace_of(socket)?);
        let _ = fs::unlink(&path);
        let create = |_| {
            let _ = fs::mkdir(folder(stats_dir), Mode::RWXU);
            open(&path, OFlags::CREATE | OFlags::EXCL)
        };
        // Another process may remove the folder while it is empty.
        let created = (0..ATTEMPTS).map(create).find(|it| !matches!(it, Err(Errno::NOENT)));
        let file = created.ok_or(Errno::NOENT)??;
        let write = |bytes: &[u8]| {
            let written = rustix::io::write(&file, bytes)?;
            if written == bytes.len() { Ok(()) } else { Err(Errno::NOSPC) }
        };
        let written = header.parts(notes, queue).try_for_each(write);
        written.and_then(|()| Self::map(&file, path.clone())).inspect_err(|_| remove(&path))
    }

    /// As [`create`](Self::create), for this process and the children that it forks from now on.
    pub(super) fn create_nameless(
        queue: &Queue,
        (notes, copies_until): (&[Note], u64),
    ) -> Result<Self> {
        let header = Header::new(queue, notes, copies_until);
        let mapping = Mapping::shared_with_children(header.len as usize)?;
        // SAFETY: the mapping is new, so nothing else refers to it.
        let mut rest = unsafe { mapping.memory().as_mut() };
        for part in header.parts(notes, queue) {
            rest.split_off_mut(..part.len()).ok_or(Errno::NOSPC)?.copy_from_slice(part);
        }
        Ok(Self { mapping, path: None, header })
    }

    /// What some process has parked for `socket`.
    pub(crate) fn find(stats_dir: &Path, socket: BorrowedFd<'_>) -> Result<Self> {
        let path = path_of(stats_dir, socket)?;
        Self::map(&open(&path, OFlags::empty())?, path)
    }

    fn map(file: &Transient, path: PathBuf) -> Result<Self> {
        let mut bytes = [0; size_of::<Header>()];
        rustix::io::pread(file, &mut bytes, 0)?;
        let header: Header = zerocopy::transmute!(bytes);
        if header.magic != MAGIC || header.len != fs::fstat(file)?.st_size as u64 {
            return Err(Errno::BADMSG);
        }
        let mapping = Mapping::file_shared_with_children(file, header.len as usize)?;
        Ok(Self { mapping, path: Some(path), header })
    }

    /// The header's first three words.
    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: the mapping is aligned and has a whole header, and every process changes these
        // words atomically.
        unsafe { &(*self.mapping.as_ptr().cast::<[AtomicU64; 3]>())[index] }
    }

    fn bytes_from(&self, offset: u64) -> &[u8] {
        let start = (offset as usize).clamp(size_of::<Header>(), self.mapping.len());
        // SAFETY: the range lies in the mapping, and nothing after the header is written again.
        unsafe {
            std::slice::from_raw_parts(self.mapping.as_ptr().add(start), self.mapping.len() - start)
        }
    }

    /// The notes, and the time by which the kernel's copies have all arrived.
    pub(super) fn notes(&self) -> (impl Iterator<Item = Note>, u64) {
        let notes = self.bytes_from(0).chunks(size_of::<Note>()).take(self.header.notes as usize);
        (notes.flat_map(Note::read_from_bytes), self.header.copies_until)
    }

    /// The first record that nobody has taken, after its position.
    pub(super) fn front(&self) -> Option<(u64, Arrival, &[u8])> {
        let position = self.word(0).load(SeqCst);
        let (arrival, payload) = Arrival::read_record(self.bytes_from(position))?;
        Some((position, arrival, payload))
    }

    /// Moves the front from one position to another, unless another process has moved it.
    pub(super) fn advance(&self, from: u64, to: u64) -> bool {
        self.word(0).compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }

    /// The records that nobody has taken.
    pub(super) fn arrivals(&self) -> impl Iterator<Item = Arrival> {
        let read = |position| Some((position, Arrival::read_record(self.bytes_from(position))?.0));
        let next = move |(position, arrival): &(u64, Arrival)| {
            read(position + arrival.record_len() as u64)
        };
        std::iter::successors(read(self.word(0).load(SeqCst)), next).map(|(_, arrival)| arrival)
    }

    /// Keeps the other holders from the kernel's queue, so that what this one peeks at is what it
    /// then receives. One that has died or stopped is not waited for long.
    pub(super) fn lock_kernel_queue(&self) {
        loop {
            let (since, now) = (self.word(2).load(SeqCst), realtime_nanos());
            if now.abs_diff(since) > LONGEST_LOOK
                && self.word(2).compare_exchange(since, now, SeqCst, SeqCst).is_ok()
            {
                return;
            }
            rustix::thread::sched_yield();
        }
    }

    pub(super) fn unlock_kernel_queue(&self) {
        self.word(2).store(0, SeqCst);
    }

    /// Removes the file, which no holder needs any more.
    pub(super) fn remove(&self) {
        if self.word(1).swap(1, SeqCst) == 0 {
            self.path.as_deref().inspect(|path| remove(path));
        }
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.word(1).load(SeqCst) != 0
    }

    /// Whether a process that has not inherited it can find it.
    pub(super) fn has_name(&self) -> bool {
        self.path.is_some()
    }
}

/// Whether a file could be made for a socket with this receive buffer.
pub(super) fn could_create(stats_dir: &Path, receive_buffer: usize) -> bool {
    getrlimit(Resource::Fsize).current.is_none_or(|limit| limit > 2 * receive_buffer as u64)
        && fs::accessat(CWD, stats_dir, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
}

/// Whether anything is parked for any socket of this user's.
pub(crate) fn any_is_parked(stats_dir: &Path) -> bool {
    check_folder(&folder(stats_dir)).is_ok()
}

/// Runs [`sweep`] for the calling thread's network namespace.
pub(crate) fn sweep_own_namespace(stats_dir: &Path) {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
    let socket = socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    if let Ok(namespace) = socket.and_then(|it| namespace_of(Transient::from(it).as_fd())) {
        sweep(stats_dir, namespace);
    }
}

/// Removes the files that nobody has mapped, and whose sockets are gone.
fn sweep(stats_dir: &Path, own_namespace: u64) {
    let (folder, mut living) = (folder(stats_dir), None);
    let names = check_folder(&folder).and_then(|()| file::list(&folder)).unwrap_or_default();
    for name in names {
        let path = folder.join(&name);
        let numbers = name.split_once('-').map(|(a, b)| (a.parse::<u64>(), b.parse::<u64>()));
        let Some((Ok(namespace), Ok(inode))) = numbers else { continue };
        let Ok(file) = open(&path, OFlags::empty()) else { continue };
        let is_unused = fs::flock(&file, FlockOperation::NonBlockingLockExclusive);
        let Ok(status) = is_unused.and_then(|()| fs::fstat(file)) else { continue };
        let is_gone = if namespace == own_namespace {
            let living = living.get_or_insert_with(bound_sockets).as_ref();
            living.is_some_and(|sockets| sockets.iter().all(|&(_, other)| other != inode))
        } else {
            status.st_mtime as u64 + FOREIGN_LIFE_SECONDS < realtime_nanos() / 1_000_000_000
        };
        if is_gone {
            remove(&path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::os::fd::AsFd;

    use super::*;
    use crate::carrier::datagram::queue::tests::arrival;

    fn scratch(name: &str) -> PathBuf {
        let folder = std::env::temp_dir().join(format!("{name}-{}", std::process::id()));
        std::fs::create_dir(&folder).unwrap();
        folder
    }

    fn take(parked: &Parked) -> Option<Vec<u8>> {
        let (position, arrival, payload) = parked.front()?;
        assert!(parked.advance(position, position + arrival.record_len() as u64));
        Some(payload.to_vec())
    }

    #[test]
    fn holders_share_the_records_and_leave_nothing_behind() {
        let (stats_dir, socket) = (scratch("parked"), UdpSocket::bind("127.0.0.1:0").unwrap());
        let (mut queue, notes) = (Queue::default(), [Note::of_kernel(1, 2)]);
        for payload in [&b"read"[..], b"one", b"", b"three"] {
            queue.push(&arrival(1, payload.len()), payload);
        }
        queue.pop();

        let first = Parked::create(&stats_dir, socket.as_fd(), &queue, (&notes, 9)).unwrap();
        let second = Parked::find(&stats_dir, socket.as_fd()).unwrap();

        assert_eq!((second.notes().0.collect::<Vec<_>>(), second.notes().1), (notes.into(), 9));
        assert_eq!(second.arrivals().last().unwrap().len, 5);
        let stale = first.front().unwrap().0;
        assert_eq!(take(&second).unwrap(), b"one");
        assert!(!first.advance(stale, stale + 1));
        assert_eq!(
            [&first, &second, &first].map(take),
            [Some(vec![]), Some(b"three".into()), None]
        );
        first.remove();
        assert!(!any_is_parked(&stats_dir));
        std::fs::remove_dir(stats_dir).unwrap();
    }

    #[test]
    fn a_file_stays_while_it_is_mapped_or_its_socket_lives() {
        let stats_dir = scratch("swept");
        let [closed_first, closed_last] = [(); 2].map(|()| UdpSocket::bind("[::1]:0").unwrap());
        let namespace = namespace_of(closed_first.as_fd()).unwrap();
        let park = |socket: &UdpSocket| {
            Parked::create(&stats_dir, socket.as_fd(), &Queue::default(), (&[], 0)).unwrap()
        };
        let remaining = || {
            sweep(&stats_dir, namespace);
            file::list(folder(&stats_dir)).unwrap_or_default().len()
        };
        let mapped = park(&closed_first);
        drop((park(&closed_last), closed_first));
        assert_eq!(remaining(), 2);

        drop(mapped);
        assert_eq!(remaining(), 1);

        drop(closed_last);
        assert_eq!(remaining(), 0);
        std::fs::remove_dir(stats_dir).unwrap();
    }

    #[test]
    fn a_folder_that_others_can_write_to_is_not_used() {
        let (stats_dir, socket) = (scratch("planted"), UdpSocket::bind("127.0.0.1:0").unwrap());
        fs::mkdir(folder(&stats_dir), Mode::RWXU).unwrap();
        fs::chmod(folder(&stats_dir), Mode::RWXU | Mode::RWXO).unwrap();

        let parked = Parked::create(&stats_dir, socket.as_fd(), &Queue::default(), (&[], 0));

        assert_eq!(parked.unwrap_err(), Errno::PERM);
        std::fs::remove_dir_all(stats_dir).unwrap();
    }
}
