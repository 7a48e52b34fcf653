//! Letting a reader keep a frame where the card put it, while a spare buffer takes its place.

use std::ptr::NonNull;

use shunt_device::{Device, Kept};

use crate::{Behind, Offered, Recognised, Ring};

impl Ring {
    /// As [`offer`](Self::offer), but what `take` returns of the frame stays valid with the [`Kept`].
    #[inline]
    pub fn lend(
        &mut self,
        owner: u32,
        take: impl for<'a> FnOnce(Recognised<'a>, Behind<'_>) -> Option<&'a [u8]>,
    ) -> Offered<(NonNull<[u8]>, Kept)> {
        if !self.device.can_keep() {
            return Offered::Left;
        }
        match self.show(owner, |packet, behind| take(packet, behind).map(NonNull::from)) {
            Offered::Taken(bytes) => {
                self.device.keep().map_or(Offered::Left, |kept| Offered::Taken((bytes, kept)))
            }
            Offered::Nothing => Offered::Nothing,
            Offered::Left => Offered::Left,
        }
    }
}
