//! A peer that lies after its handshake loses its own link, and no other.

use fabric_async::ErrorKind;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::mock::{FRAME_SIZE, Frame, Kind, Mocks, WINDOW};
use super::support::*;
use crate::harness::{Outcome, Row, cases, connected, has_warned, reliable};

cases! {
    reliable => [
        each_lie_closes_its_link_with_the_reason,
        an_oversized_frame_harms_no_other_stream,
        a_guessed_token_reaches_no_other_stream,
    ],
    each_carrier => [
        frames_are_put_back_in_order,
        a_frame_that_never_comes_is_an_error,
        nothing_may_follow_the_end,
        a_peers_reason_cannot_forge_a_log_line,
    ],
    |row| fabric(row) && connected(row) => [a_connection_without_a_handshake_is_rejected],
}

fn data(sequence: u32, len: usize) -> Frame {
    Frame::new(Kind::Data, sequence, &pattern(1, len))
}

fn lies() -> Vec<(Vec<Frame>, &'static str)> {
    let status = || Frame::new(Kind::Status, 0, &[]);
    vec![
        (
            vec![Frame {
                kind: 9,
                ..status()
            }],
            "no frame of kind 9",
        ),
        (
            vec![Frame {
                received: 1,
                ..status()
            }],
            "received more than was sent",
        ),
        (
            vec![Frame {
                consumed: 1,
                ..status()
            }],
            "consumed more than was sent",
        ),
        (
            vec![Frame {
                consumed: u32::MAX,
                ..status()
            }],
            "consumed more than was sent",
        ),
        (
            vec![Frame {
                returned: 1,
                ..status()
            }],
            "returned more than was sent",
        ),
        (vec![data(0, 0)], "a Data frame has 0 bytes"),
        (vec![data(0, FRAME_SIZE)], "a Data frame has 3072 bytes"),
        (
            vec![Frame::new(Kind::Finish, 0, b"x")],
            "a Finish frame has 1 bytes",
        ),
        (vec![data(1 << 20, 1)], "outside the window"),
        (vec![data(0, 1), data(0, 1)], "outside the window"),
        (vec![data(1, 1), data(1, 1)], "came twice"),
        (
            vec![data(0, WINDOW / 2), data(1, WINDOW / 2 + 1)],
            "more than its credit",
        ),
    ]
}

async fn each_lie_closes_its_link_with_the_reason(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let mut mocks = Mocks::new(row).await?;
    for (frames, reason) in lies() {
        let (mut mock, mut stream) = mocks.join(&listener).await?;
        for frame in &frames {
            mock.send(frame).await?;
        }
        mock.expect_reset(reason).await?;
        assert_fails(
            read_to_end(&mut stream).await,
            ErrorKind::InvalidData,
            &[&reason],
        );
        assert_fails(stream.write(b"x").await, ErrorKind::InvalidData, &[&reason]);
    }
    let (mut mock, mut stream) = mocks.join(&listener).await?;
    mock.send_bytes(data(0, 0).encode(mock.token)[..12].to_vec())
        .await?;
    let reason = "a frame of 12 bytes has no header";
    assert_fails(
        read_to_end(&mut stream).await,
        ErrorKind::InvalidData,
        &[&reason],
    );
    exchange(&mut a, &mut b).await
}

async fn an_oversized_frame_harms_no_other_stream(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let (mut mock, mut stream) = Mocks::new(row).await?.join(&listener).await?;
    if socket(&row) {
        mock.socket.write_u32_le(u32::MAX).await?;
    } else {
        // The link may end before the send does.
        let _ = mock.send(&data(0, 100 * KIB)).await;
    }
    if socket(&row) || connected(&row) {
        assert_fails(read_to_end(&mut stream).await, ErrorKind::InvalidData, &[]);
    } else {
        // A shared endpoint cannot tell whose it was, so the stream merely lacks a frame.
        let endpoint = format!("endpoint={} ", mock.peer().address()?);
        eventually(|| has_warned(&[&endpoint, &"dropped an oversized frame"])).await;
        mock.send(&data(0, 1)).await?;
        mock.send(&Frame::new(Kind::Finish, 1, &[])).await?;
        assert_eq!(read_to_end(&mut stream).await?, pattern(1, 1));
    }
    exchange(&mut a, &mut b).await
}

async fn a_guessed_token_reaches_no_other_stream(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let (mut mock, mut stream) = Mocks::new(row).await?.join(&listener).await?;
    let (own, forged) = (mock.token, Frame::new(Kind::Data, 0, b"forged"));
    if socket(&row) || connected(&row) {
        mock.send_bytes(forged.encode(own ^ 1)).await?;
        assert_fails(
            read_to_end(&mut stream).await,
            ErrorKind::InvalidData,
            &[&"another stream"],
        );
    } else {
        for guess in (0..8).flat_map(|near| [near, own.wrapping_sub(near + 1), own ^ 1 << near]) {
            mock.send_bytes(forged.encode(guess)).await?;
        }
        mock.send_bytes(b"junk".to_vec()).await?;
        mock.send(&Frame::new(Kind::Finish, 0, &[])).await?;
        assert_eq!(read_to_end(&mut stream).await?, b"");
    }
    exchange(&mut a, &mut b).await
}

async fn frames_are_put_back_in_order(row: Row) -> Outcome {
    let (listener, _) = service(row).await?;
    let (mut mock, mut stream) = Mocks::new(row).await?.join(&listener).await?;
    mock.send(&Frame::new(Kind::Finish, 3, &[])).await?;
    for (sequence, word) in [(2, "three"), (0, "one "), (1, "two ")] {
        mock.send(&Frame::new(Kind::Data, sequence, word.as_bytes()))
            .await?;
    }
    assert_eq!(read_to_end(&mut stream).await?, b"one two three");
    Ok(())
}

async fn a_frame_that_never_comes_is_an_error(row: Row) -> Outcome {
    let listener = server(row)?
        .keep_alive(4 * BRIEF)
        .bind(row.any_port())
        .await?;
    let (mut mock, mut stream) = Mocks::new(row).await?.join(&listener).await?;
    mock.send(&Frame::new(Kind::Finish, 1, &[])).await?;
    let staying_alive = async {
        // It fails once the server has given up.
        while mock.send(&Frame::new(Kind::Status, 2, &[])).await.is_ok() {
            tokio::time::sleep(BRIEF / 2).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        read = read_to_end(&mut stream) => assert_fails(read, ErrorKind::TimedOut, &[&"200ms"]),
        never = staying_alive => never,
    };
    Ok(())
}

async fn nothing_may_follow_the_end(row: Row) -> Outcome {
    let (listener, _) = service(row).await?;
    let (mut mock, mut stream) = Mocks::new(row).await?.join(&listener).await?;
    mock.send(&Frame::new(Kind::Finish, 0, &[])).await?;
    mock.send(&data(1, 1)).await?;
    mock.expect_reset("after the end of the stream").await?;
    assert_eq!(stream.read(&mut [0]).await?, 0);
    assert_fails(stream.write(b"x").await, ErrorKind::InvalidData, &[]);
    Ok(())
}

async fn a_peers_reason_cannot_forge_a_log_line(row: Row) -> Outcome {
    let (listener, _) = service(row).await?;
    let (mut mock, mut stream) = Mocks::new(row).await?.join(&listener).await?;
    mock.send(&data(0, 1)).await?;
    mock.send(&Frame::new(Kind::Reset, 1, b"bored\nINFO fine"))
        .await?;
    assert_eq!(stream.read(&mut [0; 2]).await?, 1);
    let reason = "the peer gave up: bored INFO fine";
    assert_fails(
        stream.read(&mut [0]).await,
        ErrorKind::ConnectionLost,
        &[&reason],
    );
    Ok(())
}

async fn a_connection_without_a_handshake_is_rejected(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let mut mocks = Mocks::new(row).await?;
    let (mock, _stream) = mocks.join(&listener).await?;
    let gate = mock.gate();
    // Its own token has been used up.
    for token in [0, mock.token] {
        assert_fails(
            mocks.knock(gate, token).await,
            ErrorKind::ConnectionRefused,
            &[],
        );
    }
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    exchange(&mut a, &mut b).await
}
