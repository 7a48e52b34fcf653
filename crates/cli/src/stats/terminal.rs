//! The terminal that `shunt top` draws on.

use std::io::{BufWriter, IsTerminal, Stdout, stdin, stdout};
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use anyhow::Result;
use ratatui::backend::{Backend, TermionBackend};
use ratatui::layout::Rect;
use ratatui::termion::raw::{IntoRawMode, RawTerminal};
use ratatui::termion::screen::{AlternateScreen, IntoAlternateScreen};
use ratatui::termion::terminal_size;
use ratatui::{Frame, Terminal, TerminalOptions, Viewport};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::interrupt;

/// For a terminal that does not know its size, such as a serial console.
const DEFAULT_AREA: Rect = Rect::new(0, 0, 80, 24);
/// `q`, and also Ctrl-C and Ctrl-\, which raise no signal in raw mode.
const QUIT_KEYS: &[u8] = b"qQ\x03\x1c";

type Output = BufWriter<AlternateScreen<RawTerminal<Stdout>>>;

/// The terminal, in raw mode and on its alternate screen until this is dropped.
pub(super) struct Screen(ManuallyDrop<Terminal<TermionBackend<Output>>>);

impl Screen {
    pub(super) fn enter() -> Result<Self> {
        let viewport = match terminal_size() {
            Ok((1.., 1..)) => Viewport::Fullscreen,
            _ => Viewport::Fixed(DEFAULT_AREA),
        };
        let out = BufWriter::new(stdout().into_raw_mode()?.into_alternate_screen()?);
        let mut backend = TermionBackend::new(out);
        // A console without an alternate screen still shows the shell's output.
        backend.clear()?;
        Ok(Self(ManuallyDrop::new(Terminal::with_options(backend, TerminalOptions { viewport })?)))
    }

    pub(super) fn draw(&mut self, render: impl FnOnce(&mut Frame)) -> Result<()> {
        Ok(self.0.draw(render).map(drop)?)
    }

    /// Waits for `pause` to pass. Returns true as soon as the user asks to stop.
    pub(super) fn quits_within(&self, pause: Duration) -> bool {
        let (input, deadline) = (stdin(), Instant::now() + pause);
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if interrupt::requested() {
                return true;
            }
            let left = Timespec::try_from(left).unwrap_or_default();
            if poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&left)) == Ok(1) {
                let mut key = [0];
                if rustix::io::read(&input, &mut key) != Ok(1) || QUIT_KEYS.contains(&key[0]) {
                    return true;
                }
            }
        }
        interrupt::requested()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // After a hang-up there is nothing to restore, and the libraries would panic in trying.
        if stdout().is_terminal() {
            // SAFETY: the field is never used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}
