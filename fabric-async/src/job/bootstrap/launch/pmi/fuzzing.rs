//! The check of a launcher's replies.

use std::io::Cursor;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{self, BufReader};

use super::Pmi;
use crate::ErrorKind;
use crate::fuzzing::{Input, assert_printable};
use crate::job::bootstrap::joining::Exchange;

/// An honest launcher's replies give the ranks' bytes, and damaged ones give as many or an error.
pub(crate) fn replies(mut input: Input<'_>) {
    let (keeps_roll, values) = (input.small() > 0, [input.bytes(), input.bytes()]);
    let mut replies = String::from("cmd=put_result rc=0 msg=success\n");
    if keeps_roll {
        replies += "cmd=publish_result info=ok rc=0 msg=success\n";
    }
    replies += "cmd=barrier_out\n";
    for value in values.map(hex::encode) {
        replies += &format!("cmd=get_result rc=0 msg=success value={value}\n");
    }
    replies += "cmd=lookup_result port=here\ncmd=lookup_result rc=1\ncmd=set size=2\n";
    let (is_honest, mut replies) = (input.0.is_empty(), replies.into_bytes());
    input.damage(&mut replies);

    let mut pmi = Pmi {
        rank: 0,
        size: values.len(),
        stream: BufReader::new(Box::new(io::join(Cursor::new(replies), io::sink()))),
        space: "job".into(),
        round: 0,
        keeps_roll,
        is_in_barrier: false,
        has_open_lookup: false,
    };
    let conversation = async {
        let all = pmi.all_gather(vec![1], Duration::from_secs(3600)).await?;
        let missing = pmi.call_roll().await?;
        crate::Result::Ok((all, missing, pmi.expect("set").await?.number("size")?))
    };
    match conversation.now_or_never().expect("nothing has to wait") {
        Ok((all, missing, size)) => {
            assert_eq!(all.len(), values.len());
            assert!(!is_honest || all == values && missing == [1] && size == 2);
        }
        Err(error) => {
            let kinds = [ErrorKind::InvalidData, ErrorKind::ConnectionLost];
            assert!(!is_honest && kinds.contains(&error.kind()), "{error}");
            assert_printable(&error);
        }
    }
}
