//! The terminal that `shunt top` draws on.

use std::io::{Write, stdin, stdout};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{
    LocalModes, OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcgetwinsize, tcsetattr,
};

use crate::interrupt;

const USUAL_SIZE: (usize, usize) = (80, 24);

#[derive(Clone)]
pub(super) enum Line {
    /// In reverse video.
    Heading(String),
    Plain(String),
}

/// The terminal, on its alternate screen and reading single keys until this drops.
pub(super) struct Screen {
    modes: Termios,
}

impl Screen {
    pub(super) fn enter() -> Result<Self> {
        let screen = Self { modes: tcgetattr(stdin())? };
        let mut keys = screen.modes.clone();
        keys.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
        keys.special_codes[SpecialCodeIndex::VMIN] = 1;
        // Suspended, it would leave the shell on this screen.
        keys.special_codes[SpecialCodeIndex::VSUSP] = libc::_POSIX_VDISABLE;
        tcsetattr(stdin(), OptionalActions::Now, &keys)?;
        // The alternate screen, no cursor, no wrapping.
        write!(stdout(), "\x1b[?1049h\x1b[?25l\x1b[?7l")?;
        Ok(screen)
    }

    /// Waits for `pause`, or until the user asks to stop.
    pub(super) fn quits_within(&self, pause: Duration) -> bool {
        let (input, deadline) = (stdin(), Instant::now() + pause);
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if interrupt::requested() {
                return true;
            }
            let left = Timespec::try_from(left).unwrap_or_default();
            if poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&left)) == Ok(1) {
                let mut key = [0];
                if rustix::io::read(&input, &mut key) != Ok(1) || matches!(&key, b"q" | b"Q") {
                    return true;
                }
            }
        }
        interrupt::requested()
    }

    /// The width and the height.
    pub(super) fn size(&self) -> (usize, usize) {
        let size = tcgetwinsize(stdout()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
        size.map_or(USUAL_SIZE, |it| (it.ws_col.into(), it.ws_row.into()))
    }

    pub(super) fn draw(&self, lines: &[Line], width: usize) -> Result<()> {
        let lines = lines.iter().map(|line| match line {
            Line::Heading(text) => format!("\x1b[7m{}\x1b[m", fit(text, width)),
            Line::Plain(text) => fit(text, width),
        });
        write!(stdout(), "\x1b[H{}", lines.collect::<Vec<_>>().join("\r\n"))?;
        Ok(stdout().flush()?)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write!(stdout(), "\x1b[?7h\x1b[?25h\x1b[?1049l").and_then(|()| stdout().flush());
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.modes);
    }
}

/// `text`, cut or padded to `width` characters.
pub(super) fn fit(text: &str, width: usize) -> String {
    format!("{text:<width$.width$}")
}
