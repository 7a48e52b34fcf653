//! 802.1Q tags, which the layers above never see.

use super::Plan;

pub(crate) const TAG_LEN: usize = 4;
const ADDRESSES_LEN: usize = 12;
const TAG_TYPE: [u8; 2] = [0x81, 0x00];

/// Room for headers with a tag.
pub(crate) type HeaderRoom = [u8; Plan::LONGEST_HEADERS];

/// `headers`, which [`Plan::admit`] has passed, with a tag for `vlan` after their addresses.
#[inline]
pub(crate) fn tag<'a>(headers: &[u8], vlan: u16, room: &'a mut HeaderRoom) -> &'a [u8] {
    let (addresses, rest) = headers.split_at(ADDRESSES_LEN);
    let tagged = &mut room[..headers.len() + TAG_LEN];
    tagged[..ADDRESSES_LEN].copy_from_slice(addresses);
    tagged[ADDRESSES_LEN..][..2].copy_from_slice(&TAG_TYPE);
    tagged[ADDRESSES_LEN + 2..][..2].copy_from_slice(&vlan.to_be_bytes());
    tagged[ADDRESSES_LEN + TAG_LEN..].copy_from_slice(rest);
    tagged
}

/// The frame without its tag, if it has one. Even outside a VLAN it may, for its priority.
#[inline(always)]
pub(crate) fn untag(frame: &mut [u8]) -> &[u8] {
    if is_tagged(frame) {
        frame.copy_within(..ADDRESSES_LEN, TAG_LEN);
        return &frame[TAG_LEN..];
    }
    frame
}

/// As [`untag`], for a reader that has no use for the addresses.
#[inline(always)]
pub(crate) fn past_tag(frame: &[u8]) -> &[u8] {
    if is_tagged(frame) { &frame[TAG_LEN..] } else { frame }
}

#[inline(always)]
fn is_tagged(frame: &[u8]) -> bool {
    frame.len() >= ADDRESSES_LEN + TAG_LEN && frame[ADDRESSES_LEN..][..2] == TAG_TYPE
}
