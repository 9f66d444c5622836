//! The setting that says where an endpoint's untagged messages go.

use std::ffi::c_int;

use fabric_sys as sys;

use crate::base::error::{Error, Result, check};
use crate::base::fid::Fid;
use crate::provider::{Capabilities, Provider};

/// Where an endpoint's untagged messages go. The default is `pooled(64 * 1024, 16)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receives {
    message_size: usize,
    /// The size of a buffer that takes many messages.
    pub(super) shared_size: Option<usize>,
    /// The number of buffers, or `None` if they are the caller's.
    pub(crate) depth: Option<usize>,
    pub(super) keeps_order: bool,
}

impl Receives {
    /// The endpoint keeps `depth` buffers posted, each for one message of up to `message_size`
    /// bytes, and `recv` gives the messages in order.
    ///
    /// This costs `depth` times `message_size` rounded up to a power of two. RDMA hardware pins all
    /// of it; elsewhere only the pages that messages have touched count.
    pub fn pooled(message_size: usize, depth: usize) -> Self {
        Self {
            message_size,
            shared_size: None,
            depth: Some(depth),
            keeps_order: true,
        }
    }

    /// Like [`pooled`](Self::pooled), but each of the `depth` buffers has `buffer_size` bytes and
    /// takes messages until fewer than `message_size` are left. Every message is copied out, so it
    /// suits many small ones. It needs [`MULTI_RECV`](Capabilities::MULTI_RECV).
    pub fn multi(message_size: usize, buffer_size: usize, depth: usize) -> Self {
        Self {
            shared_size: Some(buffer_size),
            ..Self::pooled(message_size, depth)
        }
    }

    /// The endpoint posts nothing itself, and messages go into the buffers given to `recv_into`.
    pub fn caller_posted() -> Self {
        Self {
            message_size: 0,
            shared_size: None,
            depth: None,
            keeps_order: true,
        }
    }

    /// Gives each message as soon as it is whole, for protocols that number their own. Otherwise a
    /// message waits for those of its sender that began to arrive before it, and for a while for those of others.
    #[must_use]
    pub fn unordered(mut self) -> Self {
        self.keeps_order = false;
        self
    }

    /// The largest message that the pool takes, or `None` if the buffers are the caller's.
    pub fn message_size(&self) -> Option<usize> {
        self.depth.map(|_| self.message_size)
    }

    /// The size of each buffer, if the provider can work this way.
    pub(crate) fn buffer_size(&self, provider: &Provider) -> Result<usize> {
        let most = provider.receive_depth();
        if let Some(depth) = self.depth.filter(|depth| !(1..=most).contains(depth)) {
            return Err(Error::invalid(format!(
                "a receive depth of {depth} is outside 1..={most}"
            )));
        }
        let Some(shared_size) = self.shared_size else {
            return Ok(self
                .message_size
                .min(provider.max_message_size())
                .saturating_add(provider.prefix_size));
        };
        provider.require(Capabilities::MULTI_RECV)?;
        if !(1..=shared_size).contains(&self.message_size) {
            let size = self.message_size;
            return Err(Error::invalid(format!(
                "a message size of {size} is outside 1..={shared_size}"
            )));
        }
        Ok(shared_size)
    }

    pub(in crate::reactor) fn configure(
        &self,
        endpoint: &Fid<sys::fid_ep>,
        provider: &Provider,
    ) -> Result<()> {
        let least_left = match self.shared_size {
            Some(_) => self.message_size,
            // No buffer has this much left, so each takes one message after all.
            None if provider.quirks.poses_as_multi_receive => usize::MAX,
            None => return Ok(()),
        };
        let (level, name) = (
            sys::FI_OPT_ENDPOINT as c_int,
            sys::FI_OPT_MIN_MULTI_RECV as c_int,
        );
        let value = (&raw const least_left).cast();
        // SAFETY: the lock; the option is a `size_t`.
        check("fi_setopt", unsafe {
            sys::fi_setopt(endpoint.as_ptr(), level, name, value, size_of::<usize>())
        })
    }
}

impl Default for Receives {
    fn default() -> Self {
        Self::pooled(64 * 1024, 16)
    }
}
