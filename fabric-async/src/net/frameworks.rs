//! What tonic's and axum's servers need of a stream and a listener.

#[cfg(feature = "tonic")]
mod tonic {
    use tonic::transport::server::Connected;

    use crate::net::{FabricStream, Link};

    /// Lets tonic's server accept these streams. This needs the `tonic` feature.
    ///
    /// A handler gets the [`Link`] with `request.extensions().get::<Link>()`. Use the link's addresses
    /// instead of `request.remote_addr()`, which returns `None`.
    impl Connected for FabricStream {
        type ConnectInfo = Link;

        fn connect_info(&self) -> Link {
            self.link().clone()
        }
    }
}

#[cfg(feature = "axum")]
mod axum {
    use std::io;
    use std::net::SocketAddr;

    use axum::extract::connect_info::Connected;
    use axum::serve::{IncomingStream, Listener};

    use crate::ErrorKind;
    use crate::net::{FabricListener, FabricStream, Link};

    /// Lets `axum::serve` accept clients from this listener. This needs the `axum` feature.
    ///
    /// axum cannot be told that accepting has failed, so such errors are logged.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// use fabric_async::net::{FabricListener, FabricStream};
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// let routes = axum::Router::new().route("/", axum::routing::get(|| async { "hello" }));
    /// let listener = FabricListener::bind("127.0.0.1:0").await?;
    /// let address = listener.local_addr()?;
    /// tokio::spawn(axum::serve(listener, routes.into_make_service()).into_future());
    ///
    /// let mut client = FabricStream::connect(address).await?;
    /// client.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").await?;
    /// let mut response = String::new();
    /// client.read_to_string(&mut response).await?;
    /// assert!(response.ends_with("hello"));
    /// # Ok(()) }
    /// ```
    impl Listener for FabricListener {
        type Io = FabricStream;
        type Addr = SocketAddr;

        async fn accept(&mut self) -> (FabricStream, SocketAddr) {
            loop {
                match Self::accept(self).await.map_err(crate::Error::from) {
                    Ok(accepted) => return accepted,
                    // axum has no way to hear of it, and trying again would spin.
                    Err(error)
                        if matches!(error.kind(), ErrorKind::Closed | ErrorKind::Unsupported) =>
                    {
                        tracing::error!(%error, "no more clients can be accepted");
                        return std::future::pending().await;
                    }
                    Err(error) => tracing::warn!(%error, "a client could not be accepted"),
                }
            }
        }

        fn local_addr(&self) -> io::Result<SocketAddr> {
            Self::local_addr(self)
        }
    }

    /// Lets an axum handler extract `ConnectInfo<Link>`, if you serve the router with
    /// `into_make_service_with_connect_info::<Link>()`. This needs the `axum` feature.
    impl Connected<IncomingStream<'_, FabricListener>> for Link {
        fn connect_info(stream: IncomingStream<'_, FabricListener>) -> Self {
            stream.io().link().clone()
        }
    }
}
