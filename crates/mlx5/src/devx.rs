//! Firmware commands, as `mlx5_ifc.h` in Linux and rdma-core lays them out. Each field has its name
//! from there.

use core::fmt;

/// Some bits of a command or a reply, counted from the top bit of the first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    name: &'static str,
    offset: usize,
    width: usize,
}

impl Field {
    /// Each bit's byte and mask, from the least significant bit up.
    fn bits(self) -> impl Iterator<Item = (usize, u8)> {
        (self.offset..self.offset + self.width).rev().map(|bit| (bit / 8, 0x80 >> (bit % 8)))
    }

    /// Its value in `reply`. Bits past the reply's end are 0.
    pub fn get(self, reply: &[u8]) -> u32 {
        let is_set = |(byte, mask): (usize, u8)| reply.get(byte).is_some_and(|it| it & mask != 0);
        self.bits().zip(0..u32::BITS).map(|(bit, place)| u32::from(is_set(bit)) << place).sum()
    }
}

macro_rules! fields {
    ($($(#[$doc:meta])* mod $module:ident at $base:literal {
        $($name:ident = $offset:literal / $width:literal),* $(,)?
    })*) => {$(
        $(#[$doc])*
        pub mod $module {
            $(
                #[doc = concat!("Width: ", $width, ".")]
                pub const $name: super::Field =
                    super::Field { name: stringify!($name), offset: $base + $offset, width: $width };
            )*
        }
    )*};
}

fields! {
    /// A command's own fields, around its context.
    mod input at 0 {
        OPCODE = 0x00 / 16, OP_MOD = 0x30 / 16, QPN = 0x48 / 24,
        CQ_UMEM_ID = 0x2c0 / 32, WQ_UMEM_ID = 0x840 / 32,
    }
    /// Every reply. `NUMBER` is a new queue's.
    mod output at 0 { STATUS = 0x00 / 8, SYNDROME = 0x20 / 32, NUMBER = 0x48 / 24 }
    /// A completion queue's context.
    mod cq at 0x80 {
        DBR_UMEM_ID = 0x20 / 32, LOG_CQ_SIZE = 0x63 / 5, UAR_PAGE = 0x68 / 24, C_EQN = 0xa0 / 32,
        LOG_PAGE_SIZE = 0xc3 / 5, DBR_ADDR = 0x1c0 / 64,
    }
    /// A queue pair's context.
    mod qp at 0xc0 {
        ISOLATE_VL_TC = 0x12 / 1, PM_STATE = 0x13 / 2, PD = 0x28 / 24, MTU = 0x40 / 3,
        LOG_MSG_MAX = 0x43 / 5, LOG_RQ_SIZE = 0x49 / 4, LOG_SQ_SIZE = 0x51 / 4,
        TS_FORMAT = 0x58 / 2, UAR_PAGE = 0x68 / 24, LOG_PAGE_SIZE = 0xa3 / 5,
        REMOTE_QPN = 0xa8 / 24, LOG_SRA_MAX = 0x388 / 3, RETRY_COUNT = 0x38d / 3,
        RNR_RETRY = 0x390 / 3, NEXT_SEND_PSN = 0x3c8 / 24, CQN_SND = 0x3e8 / 24,
        LOG_RRA_MAX = 0x488 / 3, RRE = 0x490 / 1, RWE = 0x491 / 1, MIN_RNR_NAK = 0x4a3 / 5,
        NEXT_RCV_PSN = 0x4a8 / 24, CQN_RCV = 0x4e8 / 24, DBR_ADDR = 0x500 / 64,
        DBR_UMEM_ID = 0x720 / 32,
    }
    /// The primary address path, within a queue pair's context.
    mod path at 0x180 {
        FL = 0x00 / 1, GRH = 0x28 / 1, RLID = 0x30 / 16, ACK_TIMEOUT = 0x40 / 5,
        SRC_ADDR_INDEX = 0x48 / 8, HOP_LIMIT = 0x58 / 8, RGID_RIP = 0x80 / 128,
        UDP_SPORT = 0x110 / 16, VHCA_PORT_NUM = 0x128 / 8, RMAC = 0x130 / 48,
    }
    /// The reply to a query of the general capabilities.
    mod general at 0x80 {
        LOG_MAX_QP_SZ = 0x88 / 8, ISOLATE_VL_TC_NEW = 0x93 / 1, LOG_MAX_CQ_SZ = 0xc8 / 8,
        LOG_MAX_MSG = 0x1c3 / 5, ROCE = 0x21d / 1, FL_RC_QP_WHEN_ROCE_DISABLED = 0x248 / 1,
        BF = 0x260 / 1, LOG_BF_REG_SIZE = 0x26b / 5, MAX_WQE_SZ_SQ = 0x290 / 16,
        SQ_TS_FORMAT = 0x440 / 2,
    }
    /// The reply to a query of the RoCE capabilities.
    mod roce at 0x80 {
        FL_RC_QP_WHEN_ROCE_DISABLED = 0x05 / 1, FL_RC_QP_WHEN_ROCE_ENABLED = 0x06 / 1,
        QP_TS_FORMAT = 0x1e / 2,
    }
}

/// [`input::OP_MOD`] that asks for the general capabilities in force.
pub const GENERAL_CAPABILITIES: u32 = 1;
/// [`input::OP_MOD`] that asks for the RoCE capabilities in force.
pub const ROCE_CAPABILITIES: u32 = 4 << 1 | 1;
/// [`qp::PM_STATE`] of a queue pair with no alternative path.
pub const MIGRATED: u32 = 3;

/// What a command asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    /// Reports capabilities.
    QueryCapabilities = 0x100,
    /// Makes a completion queue.
    CreateCq = 0x400,
    /// Makes a queue pair, by default an RC one with a receive queue of one segment per WQE.
    CreateQp = 0x500,
    /// Binds a queue pair to its port.
    ResetToInit = 0x502,
    /// Makes it ready to receive.
    InitToReceiving = 0x503,
    /// Makes it ready to send.
    ReceivingToSending = 0x504,
}

impl Opcode {
    /// Its name in the vendor's manual and the kernel's log.
    pub fn name(self) -> &'static str {
        match self {
            Self::QueryCapabilities => "QUERY_HCA_CAP",
            Self::CreateCq => "CREATE_CQ",
            Self::CreateQp => "CREATE_QP",
            Self::ResetToInit => "RST2INIT_QP",
            Self::InitToReceiving => "INIT2RTR_QP",
            Self::ReceivingToSending => "RTR2RTS_QP",
        }
    }

    /// The lengths of the command and of its reply.
    pub fn lengths(self) -> (usize, usize) {
        if self == Self::QueryCapabilities { (16, 16 + 4096) } else { (272, 16) }
    }
}

/// A value does not fit its field, or a field its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DoesNotFit(Field, u128);

impl fmt::Display for DoesNotFit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} does not fit the firmware's field {}", self.1, self.0.name)
    }
}

impl core::error::Error for DoesNotFit {}

/// A firmware command, with every field 0 until it is set.
#[derive(Clone, Debug)]
pub struct Command {
    opcode: Opcode,
    bytes: Vec<u8>,
}

impl Command {
    /// A command with these fields set.
    pub fn new(opcode: Opcode, fields: &[(Field, u32)]) -> Result<Self, DoesNotFit> {
        let mut command = Self { opcode, bytes: vec![0; opcode.lengths().0] };
        command.set(input::OPCODE, opcode as u32)?;
        fields.iter().try_for_each(|&(field, value)| command.set(field, value))?;
        Ok(command)
    }

    /// Sets one field and no other. It never truncates.
    pub fn set(&mut self, field: Field, value: impl Into<u128>) -> Result<(), DoesNotFit> {
        let value = value.into();
        let significant = (u128::BITS - value.leading_zeros()) as usize;
        if significant > field.width || field.offset + field.width > self.bytes.len() * 8 {
            return Err(DoesNotFit(field, value));
        }
        for (place, (index, mask)) in field.bits().enumerate() {
            let byte = &mut self.bytes[index];
            *byte = if value >> place & 1 == 1 { *byte | mask } else { *byte & !mask };
        }
        Ok(())
    }

    /// What it asks for.
    pub fn opcode(&self) -> Opcode {
        self.opcode
    }

    /// What the firmware gets.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_big_endian_and_spare_their_neighbours() {
        let fields = [(qp::MTU, 7), (qp::LOG_MSG_MAX, 30), (qp::MTU, 3), (input::QPN, 0x01_0203)];
        let command = Command::new(Opcode::InitToReceiving, &fields).unwrap();
        assert_eq!(command.as_bytes()[..12], [5, 3, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3]);
        assert_eq!(command.as_bytes()[31..34], [0, 3 << 5 | 30, 0]);
        assert_eq!(qp::LOG_MSG_MAX.get(command.as_bytes()), 30);
    }

    #[test]
    fn nothing_is_truncated() {
        let error = Command::new(Opcode::CreateQp, &[(qp::LOG_SRA_MAX, 20)]).unwrap_err();
        assert_eq!(error.to_string(), "20 does not fit the firmware's field LOG_SRA_MAX");
        assert!(Command::new(Opcode::QueryCapabilities, &[(qp::PD, 1)]).is_err());
    }
}
