//! A whole first program: an echo server and its client.

// ANCHOR: all
use fabric_async::{Connection, Listener, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr();
    tokio::spawn(async move {
        let (connection, _peer) = listener.accept().await?;
        while let Some(message) = connection.recv().await? {
            connection.send(message).await?;
        }
        Result::Ok(())
    });

    let client = Connection::connect(address).await?;
    client.send("hello").await?;
    let reply = client.recv().await?.expect("the server answers");
    let provider = client.domain().provider().name();
    println!("{}, over {provider}", String::from_utf8_lossy(&reply));
    client.shutdown().await
}
// ANCHOR_END: all
