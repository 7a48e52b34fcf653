//! Which IPv4 options and IPv6 extension headers Linux lets through to a socket.
//!
//! Source routes and security labels pass, because an administrator may have allowed them. They
//! gain a sender nothing: no reply follows the route, and it could as well leave the label out.

use shunt_device::checksum::IPV6_EXTENSIONS;

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const RECORD_ROUTE: u8 = 7;
const TIMESTAMP: u8 = 68;
const ROUTER_ALERT: u8 = 148;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const PAD_ONE: u8 = 0;
const PAD_MANY: u8 = 1;
const ROUTER_ALERT_6: u8 = 5;
const TELEMETRY: u8 = 0x31;
const JUMBO: u8 = 0xc2;
/// RFC 8200 §4.2: an unknown option from here up condemns its packet.
const FIRST_TO_OBEY: u8 = 0x40;
const MOST_PADDING: usize = 7;
/// `max_hbh_opts_number` and `max_dst_opts_number`.
const MOST_OPTIONS: usize = 8;

/// Whether `packet` starts with an IPv4 header whose options are acceptable (RFC 791).
#[cold]
pub(super) fn ipv4_header_is_sound(packet: &[u8]) -> bool {
    let Some(&first @ 0x45..0x50) = packet.first() else { return false };
    let Some(mut rest) = packet.get(20..usize::from(first & 0x0f) * 4) else { return false };
    let (mut routes, mut stamps) = (0, 0);
    loop {
        let len = match *rest {
            [] | [END, ..] => return routes < 2 && stamps < 2,
            [NO_OPERATION, ..] => 1,
            [_, len @ 2..=u8::MAX, ..] => len.into(),
            _ => return false,
        };
        let Some((option, later)) = rest.split_at_checked(len) else { return false };
        if !ipv4_option_is_sound(option) {
            return false;
        }
        routes += u8::from(option[0] == RECORD_ROUTE);
        stamps += u8::from(option[0] == TIMESTAMP);
        rest = later;
    }
}

fn ipv4_option_is_sound(option: &[u8]) -> bool {
    const WITH_ADDRESS: u8 = 1;
    const PRESPECIFIED: u8 = 3;
    // The pointer counts from 1, and one that lies past the end means that the list is full.
    let room = |pointer: u8| (option.len() + 1).saturating_sub(pointer.into());
    match *option {
        [RECORD_ROUTE, _, pointer @ 4..=u8::MAX, ..] => !(1..4).contains(&room(pointer)),
        [TIMESTAMP, _, pointer @ 5..=u8::MAX, flags, ..] => match (room(pointer), flags & 0x0f) {
            (0, kind) => kind == PRESPECIFIED || flags >> 4 != 0x0f,
            (room, WITH_ADDRESS | PRESPECIFIED) => room >= 8,
            (room, _) => room >= 4,
        },
        [ROUTER_ALERT, ..] => option.len() >= 4,
        [RECORD_ROUTE | TIMESTAMP, ..] => false,
        _ => true,
    }
}

/// Steps over an IPv6 packet's extension headers, of which the first is at `start` and of type
/// `kind`. Returns the type and the place of what follows, if they are acceptable (RFC 8200 §4).
#[cold]
pub(super) fn skip_extensions(packet: &[u8], mut kind: u8, start: usize) -> Option<(u8, usize)> {
    let mut at = start;
    while IPV6_EXTENSIONS.contains(&kind) {
        let [next, units] = *packet.get(at..)?.first_chunk()?;
        let body = packet.get(at + 2..at + 8 * (usize::from(units) + 1))?;
        let sound = match kind {
            // It has no segments left.
            ROUTING => matches!(body, [_, 0, ..]),
            // The kernel adds this header to a merged packet that is too long for its length field.
            HOP_BY_HOP if matches!(body, [JUMBO, 4, _, _, _, _]) => {
                at == start && packet.len() - start > u16::MAX.into()
            }
            HOP_BY_HOP => at == start && ipv6_options_are_sound(body, true),
            _ => ipv6_options_are_sound(body, false),
        };
        sound.then_some(())?;
        (kind, at) = (next, at + 2 + body.len());
    }
    Some((kind, at))
}

fn ipv6_options_are_sound(body: &[u8], hop_by_hop: bool) -> bool {
    let (mut rest, mut padding, mut count) = (body, 0, 0);
    while let [kind, ..] = *rest {
        let len = if kind == PAD_ONE { 1 } else { 2 + usize::from(*rest.get(1).unwrap_or(&0)) };
        let Some((option, later)) = rest.split_at_checked(len) else { return false };
        let sound = match kind {
            PAD_ONE | PAD_MANY => option.iter().skip(2).all(|byte| *byte == 0),
            ROUTER_ALERT_6 if hop_by_hop => len == 4,
            // RFC 9486 §3: it is aligned to four bytes, and the body starts two into the header.
            TELEMETRY if hop_by_hop => (body.len() - rest.len()) % 4 == 2,
            _ => kind < FIRST_TO_OBEY,
        };
        (padding, count) = if kind <= PAD_MANY { (padding + len, count) } else { (0, count + 1) };
        if !sound || padding > MOST_PADDING || count > MOST_OPTIONS {
            return false;
        }
        rest = later;
    }
    true
}
