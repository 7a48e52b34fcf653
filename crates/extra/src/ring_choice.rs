//! `SO_VMA_RING_ALLOC_LOGIC`: a socket's own answer to what gets a ring.

use shunt_sockets::RingChoice;
use shunt_sys::{Errno, Result};

/// The bits of the mask, each of which says that its field counts.
const PROFILE: u32 = 1 << 0;
const USER_ID: u32 = 1 << 1;
const INGRESS: u32 = 1 << 2;
const EGRESS: u32 = 1 << 3;

/// `vma_ring_alloc_logic_attr`: a mask, the logic, a profile, a user's id, and a bit for each direction.
pub(crate) type Attributes = [u32; 5];

/// The choice that the option makes, or `None` if it names neither direction. A ring serves both.
pub(crate) fn read(
    [mask, logic, profile, id, directions]: Attributes,
) -> Result<Option<RingChoice>> {
    // No profile can have been made.
    if mask & (PROFILE | USER_ID | INGRESS | EGRESS) == 0 || mask & PROFILE != 0 && profile != 0 {
        return Err(Errno::INVAL);
    }
    let choice = match logic {
        0 | 1 => RingChoice::Interface,
        10 => RingChoice::Socket,
        11 => RingChoice::User(if mask & USER_ID == 0 { 0 } else { id }),
        // As in the settings, a ring for each core becomes one for each thread.
        20 | 30 | 31 => RingChoice::Thread,
        _ => return Err(Errno::INVAL),
    };
    let has_direction =
        mask & INGRESS != 0 && directions & 1 != 0 || mask & EGRESS != 0 && directions & 2 != 0;
    Ok(has_direction.then_some(choice))
}
