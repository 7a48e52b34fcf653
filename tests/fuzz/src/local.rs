//! The ring between two programs on one host, with a peer that may scribble on it.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use shunt_local::{CAPACITY, End, Segment, Side};

use crate::input::Input;

/// Where the first ring's shared words lie in the file.
const WORDS: [u64; 5] = [0, 128, 256, 384, 512];

/// An honest peer gets the stream intact, however often it switches between the ring and the kernel.
/// Any other can make neither end panic, wait, or touch more than a ring's worth of memory.
pub fn local(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    let file = Segment::create().unwrap();
    let [mut sender, mut receiver] =
        [Side::Host, Side::Guest].map(|side| End::new(Segment::map(file.as_fd()).unwrap(), side));
    let memory = std::fs::File::from(file.as_fd().try_clone_to_owned().unwrap());
    let (writer, reader, is_honest) = (sender.writer(), receiver.reader(), input.any::<bool>());
    let (mut kernel, mut expected, mut next) = (Vec::new(), VecDeque::new(), 0_u8);
    reader.poll();
    while input.remains() {
        let len = input.pick(&[1, 1, 7, 4095, 4096, 70_001, CAPACITY / 3]);
        match input.below(8) {
            0..3 if writer.reserve(len, input.pick(&[CAPACITY, usize::MAX, 5000])) => {
                // A prime period shows a missing or repeated stretch of any of those lengths.
                let message: Vec<_> =
                    (0..len).map(|at| ((usize::from(next) + at) % 251) as u8).collect();
                next = ((usize::from(next) + len) % 251) as u8;
                writer.put(&message);
                writer.publish();
                expected.extend(message);
            }
            3 => {
                let taken = writer.take_back(0).concat();
                assert!(taken.len() <= CAPACITY);
                kernel.extend(taken);
                writer.finish_take_back();
            }
            4 if !is_honest => {
                let word = input.mostly(&[0, 1, u64::MAX, 1 << 63, 1 << 32, 1 << 20, 1 << 20 | 1]);
                memory.write_all_at(&word.to_ne_bytes(), input.pick(&WORDS)).unwrap();
            }
            _ => {
                let unread = reader.look();
                let asks_kernel = unread.is_empty() || unread.is_fenced();
                let mut got = if asks_kernel { std::mem::take(&mut kernel) } else { Vec::new() };
                let copy = reader.bytes(&unread, len).concat();
                assert!(unread.len() <= CAPACITY && copy.len() <= len);
                if reader.consume(&unread, len) {
                    got.extend(copy);
                }
                if is_honest {
                    assert!(
                        got.iter().copied().eq(expected.drain(..got.len())),
                        "the stream has changed"
                    );
                }
            }
        }
    }
    assert!(
        !is_honest || kernel.len() + reader.look().len() == expected.len(),
        "bytes are missing"
    );
    is_honest
}
