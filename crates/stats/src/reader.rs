//! The command's side: copies of another process's counters.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use rustix::fs::{Mode, OFlags};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::directory::UNTRUSTED;
use crate::layout::{BASELINE, Header, MAGIC, MAPPED_LEN, Table, VERSION};
use crate::record::{Group, Multiplexer, Process, Record, Ring, Socket};

/// Why a process's counters could not be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The process has just ended, or is only starting.
    #[error("the process has ended")]
    Gone,
    /// The file is not what its name says.
    #[error("{:?} is not a Shunt counters file, or is damaged", .0)]
    Corrupt(PathBuf),
    /// Another release of the library wrote it.
    #[error("{:?} has format {}, and this command reads format {VERSION}; use the `shunt` that came with that library", .0, .1)]
    Version(PathBuf, u64),
    /// The system refused.
    #[error("cannot use {:?}: {}", .0, .1)]
    Io(PathBuf, io::Error),
    /// Somebody else captures this process's packets.
    #[error("another `shunt dump` is capturing from this process")]
    Busy,
}

/// One process's file.
#[derive(Debug)]
pub struct Reader {
    pub(crate) file: File,
    path: PathBuf,
    pid: u32,
    is_in_proc: bool,
}

/// A process's counters at one moment.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Its id as the reader sees it.
    pub pid: u32,
    /// Its own record.
    pub process: Process,
    /// The totals of all its sockets, open and closed.
    pub totals: Socket,
    /// Its open sockets, in order of descriptor.
    pub sockets: Vec<Socket>,
    /// Whether some open sockets may have found no room for a record of their own.
    pub has_overflowed: bool,
    /// Its rings.
    pub rings: Vec<Ring>,
    /// Its multicast memberships.
    pub groups: Vec<Group>,
    /// Its calls of `poll` and `select`, and its epoll sets.
    pub multiplexers: Vec<Multiplexer>,
}

impl Snapshot {
    /// For a process that has counted nothing.
    pub fn empty(pid: u32) -> Self {
        let (process, totals) = (Process::empty(), Socket::empty());
        let (sockets, rings, groups, multiplexers) = Default::default();
        Self { pid, process, totals, sockets, has_overflowed: false, rings, groups, multiplexers }
    }

    /// Subtracts `earlier` from every total, leaving the growth since then.
    fn subtract(&self, earlier: &Self) {
        self.process.subtract_totals(&earlier.process);
        self.totals.subtract_totals(&earlier.totals);
        Record::subtract_each(&self.sockets, &earlier.sockets);
        Record::subtract_each(&self.rings, &earlier.rings);
        Record::subtract_each(&self.multiplexers, &earlier.multiplexers);
    }
}

/// The header and the used part of each table, as they are in the file.
struct Image {
    header: Header,
    tables: [Vec<u8>; 3],
}

impl Image {
    /// Returns the overflow slot's record, and the other records in use.
    fn records<T: Table>(&self) -> (Option<T>, Vec<T>) {
        let mut records = self.tables[T::INDEX]
            .chunks(T::STRIDE)
            .filter_map(|slot| T::read_from_prefix(slot).ok().map(|(record, _)| record));
        (records.next(), records.filter(|record| record.serial().get() != 0).collect())
    }

    fn into_snapshot(self, pid: u32) -> Snapshot {
        let (overflow, mut sockets) = self.records::<Socket>();
        let (rings, groups) = (self.records().1, self.records().1);
        let Header { process, closed: totals, multiplexers, .. } = self.header;
        sockets.iter().chain(&overflow).for_each(|socket| totals.add_totals(socket));
        for socket in &sockets {
            socket.tx_detour.catch_up(socket.tx_packets.get());
            socket.rx_detour.catch_up(socket.rx_packets.get());
        }
        sockets.sort_by_key(|socket| socket.fd.get());
        let has_overflowed = overflow.is_some_and(|it| it.serial().get() != 0);
        let multiplexers = multiplexers.into_iter().filter(|it| it.serial().get() != 0).collect();
        Snapshot { pid, process, totals, sockets, has_overflowed, rings, groups, multiplexers }
    }
}

impl Reader {
    /// Opens a file. `pid` overrides the ID in the file, which differs if the process is in another
    /// PID namespace.
    pub fn open(path: &Path, pid: Option<u32>) -> Result<Self, ReadError> {
        Self::open_with(path, pid, UNTRUSTED)
    }

    /// Opens a file through the link to it in `/proc/PID/fd`.
    pub(crate) fn open_nameless(link: &Path, pid: u32) -> Result<Self, ReadError> {
        Self::open_with(link, Some(pid), UNTRUSTED - OFlags::NOFOLLOW)
    }

    fn open_with(path: &Path, pid: Option<u32>, flags: OFlags) -> Result<Self, ReadError> {
        let open = |access| rustix::fs::open(path, flags | access, Mode::empty());
        let file = match open(OFlags::RDWR).or_else(|_| open(OFlags::RDONLY)) {
            Ok(file) => File::from(file),
            Err(rustix::io::Errno::NOENT) => return Err(ReadError::Gone),
            Err(errno) => return Err(ReadError::Io(path.into(), errno.into())),
        };
        let mut reader = Self { file, path: path.into(), pid: 0, is_in_proc: pid.is_some() };
        let whole = |file: std::fs::Metadata| file.is_file() && file.len() >= MAPPED_LEN as u64;
        let header: Header = reader.read(0)?;
        match (header.magic.get(), header.version.get()) {
            (0, _) => return Err(ReadError::Gone),
            (MAGIC, VERSION) if reader.file.metadata().is_ok_and(whole) => {}
            (MAGIC, version) if version != VERSION => {
                return Err(ReadError::Version(reader.path, version));
            }
            _ => return Err(ReadError::Corrupt(reader.path)),
        }
        reader.pid = pid.unwrap_or(header.pid.get() as u32);
        Ok(reader)
    }

    /// The process's id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Whether `/proc` shows the process under that id. It may not, if only its file was found.
    pub fn is_in_proc(&self) -> bool {
        self.is_in_proc
    }

    /// The program's name.
    pub fn program(&self) -> Result<String, ReadError> {
        Ok(self.read::<Header>(0)?.process.program.get())
    }

    /// Whether the process has ever opened a ring.
    pub fn has_had_ring(&self) -> bool {
        let used = self.read::<[u64; 3]>(offset_of!(Header, used));
        used.is_ok_and(|used| used[Ring::INDEX] != 0)
    }

    /// Whether the process still publishes here.
    pub fn is_live(&self) -> bool {
        use rustix::fs::FlockOperation::{NonBlockingLockShared, Unlock};
        let free = rustix::fs::flock(&self.file, NonBlockingLockShared).is_ok();
        let _ = rustix::fs::flock(&self.file, Unlock);
        !free
    }

    /// The counters since the process started.
    pub fn since_start(&self) -> Result<Snapshot, ReadError> {
        Ok(self.consistent_image()?.into_snapshot(self.pid))
    }

    /// The counters since [`zero`](Self::zero) was last called by anybody, or else since the start.
    pub fn since_zero(&self) -> Result<Snapshot, ReadError> {
        let snapshot = self.since_start()?;
        if let Ok(baseline) = self.image(BASELINE) {
            snapshot.subtract(&baseline.into_snapshot(self.pid));
        }
        Ok(snapshot)
    }

    /// Saves the current totals as the baseline. The process's own counters do not change.
    pub fn zero(&self) -> Result<(), ReadError> {
        let Image { mut header, tables } = self.consistent_image()?;
        self.write(BASELINE + Ring::OFFSET, &tables[Ring::INDEX])?;
        self.write(BASELINE + Group::OFFSET, &tables[Group::INDEX])?;
        self.write(BASELINE + Socket::OFFSET, &tables[Socket::INDEX])?;
        self.write(BASELINE, header.as_mut_bytes())
    }

    /// Asks the process to log at the level with this number.
    pub fn request_log_level(&self, level: u8) -> Result<(), ReadError> {
        self.write(offset_of!(Header, process.log_level), (u64::from(level) + 1).as_bytes())
    }

    /// Asks the process to start its log lines with this much detail, from 0 to 3.
    pub fn request_log_details(&self, details: u8) -> Result<(), ReadError> {
        let request = u64::from(details) + 1;
        self.write(offset_of!(Header, process.log_details), request.as_bytes())
    }

    /// Copies the counters, and retries if a socket closed meanwhile, because it would be counted
    /// twice or not at all.
    fn consistent_image(&self) -> Result<Image, ReadError> {
        const RETRIES: usize = 16;
        let sequence = || self.read::<u64>(offset_of!(Header, sequence));
        for _ in 0..RETRIES {
            // Read the sequence lock separately, because `pread` copies bytes in no defined order.
            let before = sequence()?;
            fence(Acquire);
            let image = self.image(0)?;
            fence(Acquire);
            if before % 2 == 0 && sequence()? == before {
                return Ok(image);
            }
        }
        self.image(0)
    }

    fn image(&self, base: usize) -> Result<Image, ReadError> {
        let header = self.read(base)?;
        fence(Acquire);
        let tables = [
            self.table::<Ring>(base, &header)?,
            self.table::<Group>(base, &header)?,
            self.table::<Socket>(base, &header)?,
        ];
        Ok(Image { header, tables })
    }

    fn table<T: Table>(&self, base: usize, header: &Header) -> Result<Vec<u8>, ReadError> {
        let used = header.used[T::INDEX].get();
        if used > T::SLOTS as u64 {
            return Err(self.corrupt());
        }
        let mut bytes = vec![0; used as usize * T::STRIDE];
        self.read_into(base + T::OFFSET, &mut bytes).map(|()| bytes)
    }

    pub(crate) fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T, ReadError> {
        let mut value = <T as FromZeros>::new_zeroed();
        self.read_into(offset, value.as_mut_bytes()).map(|()| value)
    }

    pub(crate) fn read_into(&self, offset: usize, bytes: &mut [u8]) -> Result<(), ReadError> {
        self.file.read_exact_at(bytes, offset as u64).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.corrupt(),
            _ => self.failed(error),
        })
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), ReadError> {
        self.file.write_all_at(bytes, offset as u64).map_err(|error| self.failed(error))
    }

    pub(crate) fn corrupt(&self) -> ReadError {
        ReadError::Corrupt(self.path.clone())
    }

    pub(crate) fn failed(&self, error: io::Error) -> ReadError {
        ReadError::Io(self.path.clone(), error)
    }
}
