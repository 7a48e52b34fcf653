//! The watcher process.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, Signal, Uid, kill_process, pidfd_open};
use rustix::thread::{self, CapabilitySet};
use shunt_device::Commands;
use shunt_handover::{Command, Program, SharedArena, Stream, Watcher};
use shunt_netns::{TIMEOUT, wait_until};
use shunt_sys::Errno;

use crate::adopter::{Adopter, flow};
use crate::endings::next_read;
use crate::network::{Family, Network, unacknowledged};
use crate::owner::LARGEST_STEP;
use crate::traffic::{Dice, KB, assert_pattern, converse, expect, pattern, send};

pub(crate) fn spawn(shared_arena: &SharedArena, remove_at_end: Option<&str>) -> Watcher {
    try_spawn(shared_arena, remove_at_end).unwrap()
}

pub(crate) fn try_spawn(
    shared_arena: &SharedArena,
    remove_at_end: Option<&str>,
) -> Result<Watcher, Errno> {
    let path = remove_at_end.map(|path| CString::new(path).unwrap());
    let executable = File::open("/proc/self/exe").unwrap();
    let command = Command {
        program: Program::Fd(executable.as_fd()),
        argv: &[c"watcher"],
        passed: Some(executable.as_fd()),
        remove_at_end: path.as_deref(),
    };
    Watcher::spawn(&command, shared_arena)
}

fn isolated_watcher() -> (SharedArena, Watcher) {
    shunt_netns::isolate();
    let shared_arena = SharedArena::new().unwrap();
    let watcher = spawn(&shared_arena, None);
    (shared_arena, watcher)
}

fn proc_file(watcher: &Watcher, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", watcher.pid().as_raw_nonzero()).into()
}

/// The watcher's descriptors, and what each is open on.
fn descriptors(watcher: &Watcher) -> Vec<(PathBuf, String)> {
    let paths = fs::read_dir(proc_file(watcher, "fd")).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read_link(path).unwrap().display().to_string())).collect()
}

fn count_pipes(watcher: &Watcher) -> usize {
    descriptors(watcher).iter().filter(|(_, target)| target.starts_with("pipe:")).count()
}

/// Ends the channel, as the program's death would, and waits for the watcher to exit.
fn abandon(watcher: Watcher) {
    let process = pidfd_open(watcher.pid(), PidfdFlags::empty()).unwrap();
    drop(watcher);
    let patience = TIMEOUT.try_into().unwrap();
    assert_eq!(poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&patience)), Ok(1));
}

#[test]
fn it_takes_nothing_of_the_programs_and_survives_its_signals() {
    let inheritable = rustix::pipe::pipe().unwrap();
    let (shared_arena, mut watcher) = isolated_watcher();
    assert_eq!(count_pipes(&watcher), 0);
    assert_eq!(descriptors(&watcher).iter().filter(|(_, to)| to == "/dev/null").count(), 3);
    assert_eq!(fs::read(proc_file(&watcher, "environ")).unwrap(), b"");
    assert_eq!(rustix::process::getsid(Some(watcher.pid())), Ok(watcher.pid()));

    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        kill_process(watcher.pid(), signal).unwrap();
    }
    let stream = shared_arena.stream().unwrap();
    watcher.guard(&stream, inheritable.0.as_fd()).unwrap();
    watcher.release([&stream]).and(watcher.await_release(TIMEOUT)).unwrap();
    assert!(watcher.alive());

    watcher.guard(&stream, inheritable.0.as_fd()).unwrap();
    kill_process(watcher.pid(), Signal::KILL).unwrap();
    wait_until("it is dead", || !watcher.alive());
    assert_eq!(watcher.release([&stream]).and(watcher.await_release(TIMEOUT)), Ok(()));
    assert!(watcher.guard(&stream, inheritable.0.as_fd()).is_err());
}

#[test]
fn a_program_that_is_missing_or_no_watcher_is_an_error() {
    let shared_arena = SharedArena::new().unwrap();
    let start = |path| {
        let (program, argv) = (Program::Path(path), &[c"watcher"][..]);
        Watcher::spawn(&Command { program, argv, passed: None, remove_at_end: None }, &shared_arena)
            .err()
    };
    assert_eq!(start(c"/no/such/program"), Some(Errno::NOENT));
    assert_eq!(start(c"/bin/true"), Some(Errno::PIPE));
}

#[test]
fn release_returns_only_when_the_duplicates_are_closed() {
    let (shared_arena, mut watcher) = isolated_watcher();
    let (pipe, _writer) = rustix::pipe::pipe().unwrap();
    let streams: Vec<Stream> = (0..600).map(|_| shared_arena.stream().unwrap()).collect();
    watcher.hold_keep_alives(9, &[pipe.as_fd(), pipe.as_fd()]).unwrap();
    streams.iter().for_each(|stream| watcher.guard(stream, pipe.as_fd()).unwrap());
    watcher.release([&streams[0]]).and(watcher.await_release(TIMEOUT)).unwrap();
    assert_eq!(count_pipes(&watcher), 2 + 599);

    kill_process(watcher.pid(), Signal::STOP).unwrap();
    let status = || fs::read_to_string(proc_file(&watcher, "status")).unwrap();
    wait_until("it has stopped", || status().contains("T (stopped)"));
    let unanswered =
        watcher.release([&streams[1]]).and(watcher.await_release(Duration::from_millis(5)));
    kill_process(watcher.pid(), Signal::CONT).unwrap();
    assert_eq!(unanswered, Err(Errno::TIMEDOUT));

    watcher.drop_keep_alives(9).unwrap();
    watcher.release(&streams).and(watcher.await_release(TIMEOUT)).unwrap();
    assert_eq!(count_pipes(&watcher), 0);
}

#[test]
fn a_user_with_capabilities_gets_a_watcher_that_can_hand_back() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted_on(Family::V4, 80);
    let start_as_nobody = || {
        thread::set_keep_capabilities(true).unwrap();
        let nobody = Uid::from_raw(65_534);
        thread::set_thread_res_uid(nobody, nobody, nobody).unwrap();
        let kept =
            CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW | CapabilitySet::NET_BIND_SERVICE;
        let sets = thread::CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        };
        thread::set_capabilities(None, sets).unwrap();
        spawn(&adopter.shared_arena, None)
    };
    let watcher = std::thread::scope(|scope| scope.spawn(start_as_nobody).join().unwrap());
    adopter.watcher = Some(watcher);
    let mut adoption = adopter.adopt(&near);
    adoption.write(&pattern(0..9000));
    adopter.device.unsteer(&flow(&adoption.socket_info)).unwrap();

    abandon(adopter.watcher.take().unwrap());

    expect(&far, 0..9000);
    converse(&near, &far);
}

#[test]
fn a_scribbled_record_gives_a_reset_and_harms_no_other_connection() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    adopter.watcher = Some(spawn(&adopter.shared_arena, None));
    // The first eight records lie at the shared arena's start. These are the offsets of the sent,
    // written and read marks, the phase, the rings' sizes and places, and the socket's cookie.
    let fields = [8, 12, 16, 28, 32, 36, 40, 64];
    let pairs: Vec<_> = (0..=fields.len()).map(|_| network.accepted(Family::V4)).collect();
    let mut adoptions = Vec::new();
    for (near, far) in &pairs {
        send(far, 0..10);
        wait_until("it arrives", || unacknowledged(far) == 0);
        adoptions.push(adopter.adopt(near));
    }
    for adoption in &mut adoptions {
        adoption.write(&pattern(0..100));
        adopter.device.unsteer(&flow(&adoption.socket_info)).unwrap();
    }
    let watcher = adopter.watcher.take().unwrap();
    let is_programs = |(path, target): &(PathBuf, String)| {
        target.contains("shunt-arena") && fs::metadata(path).unwrap().len() > 0
    };
    let path = descriptors(&watcher).into_iter().find(is_programs).unwrap().0;
    let shared_arena = File::options().write(true).open(path).unwrap();
    assert!(shared_arena.set_len(0).is_err());
    for (index, field) in fields.into_iter().enumerate() {
        let progress = adoptions[index].stream.progress();
        let absurd = match field {
            8 | 12 => (progress.written + (1 << 30)).0,
            16 => (progress.read - (1 << 30)).0,
            _ => 0x7777_7777,
        };
        shared_arena.write_all_at(&absurd.to_ne_bytes(), index as u64 * 256 + field).unwrap();
    }

    abandon(watcher);

    let ((near, far), scribbled) = pairs.split_last().unwrap();
    for ((near, _), field) in scribbled.iter().zip(fields) {
        assert_eq!(next_read(near), Err(ErrorKind::ConnectionReset), "field {field}");
    }
    expect(near, 0..10);
    expect(far, 0..100);
}

/// Starts an owner of `socket` and kills it at a random moment. Returns its last report, of bytes
/// written and read, once its watcher has finished.
fn kill_an_owner(socket: TcpStream, dice: &mut Dice) -> (usize, usize) {
    let marker = std::env::temp_dir()
        .join(format!("shunt-owner-{}", rustix::thread::gettid().as_raw_nonzero()));
    fs::write(&marker, "").unwrap();
    let mut owner = std::process::Command::new("/proc/self/exe")
        .arg0("owner")
        .env("SHUNT_TEST_MARKER", &marker)
        .stdin(OwnedFd::from(socket))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut reports = BufReader::new(owner.stdout.take().unwrap()).lines().map(Result::unwrap);
    let early = reports.nth(dice.below(20)).expect("the owner died by itself");
    std::thread::sleep(Duration::from_micros(dice.below(2000) as u64));
    owner.kill().unwrap();
    assert_eq!(owner.wait().unwrap().code(), None);
    wait_until("the watcher has finished", || !marker.exists());
    let last = reports.last().unwrap_or(early);
    let (written, read) = last.split_once(' ').unwrap();
    (written.parse().unwrap(), read.parse().unwrap())
}

fn read_to_end(mut socket: &TcpStream) -> (Vec<u8>, Result<(), ErrorKind>) {
    let mut bytes = Vec::new();
    let ending = socket.read_to_end(&mut bytes).map(drop).map_err(|error| error.kind());
    (bytes, ending)
}

const KILLS: usize = 24;

#[test]
fn a_killed_owners_peer_gets_every_accepted_byte_and_then_a_fin() {
    let (network, mut dice) = (Network::new(), Dice(5));
    for family in Family::ALL.into_iter().cycle().take(KILLS) {
        let (near, far) = network.accepted(family);
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| read_to_end(&far));
            let (written, _) = kill_an_owner(near, &mut dice);
            let (bytes, ending) = reader.join().unwrap();
            assert_eq!(ending, Ok(()));
            assert!((written..written + LARGEST_STEP).contains(&bytes.len()));
            assert_pattern(&bytes, 0);
        });
    }
}

#[test]
fn another_holder_carries_on_after_the_owner_is_killed() {
    const TOTAL: usize = 2048 * KB;
    let (network, mut dice) = (Network::new(), Dice(6));
    for family in Family::ALL.into_iter().cycle().take(KILLS) {
        let (near, far) = network.connected(family);
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| read_to_end(&far));
            let writer = scope.spawn(|| send(&far, 0..TOTAL));
            let (written, read) = kill_an_owner(near.try_clone().unwrap(), &mut dice);
            let holder = scope.spawn(|| read_to_end(&near));
            writer.join().unwrap();
            for end in [&near, &far] {
                end.shutdown(Shutdown::Write).unwrap();
            }
            let ((rest, near_ending), (bytes, far_ending)) =
                (holder.join().unwrap(), reader.join().unwrap());
            assert_eq!((near_ending, far_ending), (Ok(()), Ok(())));
            assert!((read..read + LARGEST_STEP).contains(&(TOTAL - rest.len())));
            assert_pattern(&rest, TOTAL - rest.len());
            assert!(bytes.len() >= written);
            assert_pattern(&bytes, 0);
        });
    }
}

#[test]
fn unread_bytes_at_the_owners_death_reset_the_peer() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    adopter.watcher = Some(spawn(&adopter.shared_arena, None));
    let (near, far) = network.accepted(Family::V4);
    let mut adoption = adopter.adopt(&near);
    send(&far, 0..100);
    adopter.turn_until(&mut adoption, |adoption| adoption.engine.readable() == 100);
    adopter.device.unsteer(&flow(&adoption.socket_info)).unwrap();
    let _stream = adoption.stream;
    drop(near);
    abandon(adopter.watcher.take().unwrap());
    assert_eq!(next_read(&far), Err(ErrorKind::ConnectionReset));
}
