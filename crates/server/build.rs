fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rerun-if-changed=../api/proto");
    let descriptors = protox::compile(["peer_calls.proto"], ["proto", "../api/proto"])?;
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .btree_map(".")
        .extern_path(".allot.v1", "::allot_api::proto")
        .compile_fds(descriptors)?;
    Ok(())
}
