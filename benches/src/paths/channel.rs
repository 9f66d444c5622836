//! A message channel, in a task on Tokio's default runtime.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fabric_async::net::Channel;
use futures::SinkExt;

use super::{Side, service};
use crate::case::{Case, PAYLOAD, Role};
use crate::meter::{Meter, Samples};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flush {
    EachRound,
    EachMessage,
}

pub(super) async fn measure(
    case: Case,
    side: Side,
    flush: Flush,
) -> Result<(Samples, Side, Channel)> {
    let mut channel = Channel::new(service::stream(&case, &side).await?);
    channel.set_max_message_size(case.size);
    let ((sends, send_size), (receives, receive_size)) = case.traffic(side.role);
    let outgoing: Vec<Bytes> = (0..sends)
        .map(|_| vec![PAYLOAD; send_size].into())
        .collect();
    let mut meter = Meter::new(&case, side.role);

    side.control.barrier()?;
    for rounds in case.phases() {
        meter.start();
        for _ in 0..rounds {
            if side.role == Role::Target {
                receive(&mut channel, receives, receive_size).await?;
            }
            for message in &outgoing {
                channel.feed(message.clone()).await?;
                if flush == Flush::EachMessage {
                    channel.flush().await?;
                }
            }
            channel.flush().await?;
            if side.role == Role::Initiator {
                receive(&mut channel, receives, receive_size).await?;
                meter.lap();
            }
        }
    }
    Ok((
        meter.finish(&service::describe(channel.link())),
        side,
        channel,
    ))
}

async fn receive(channel: &mut Channel, count: usize, size: usize) -> Result<()> {
    for _ in 0..count {
        let message = channel
            .recv()
            .await?
            .context("the peer closed the channel")?;
        ensure!(
            message.len() == size && message.last() == Some(&PAYLOAD),
            "a message is damaged"
        );
    }
    Ok(())
}
