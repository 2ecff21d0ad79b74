fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["allot/v1/allot.proto", "allot/v1/agent.proto"], ["proto"])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), protox::prost::Message::encode_to_vec(&descriptors))?;
    tonic_prost_build::configure()
        .btree_map(".")
        .bytes(".allot.v1.Output.data")
        .bytes(".allot.v1.UploadBlobRequest.data")
        .bytes(".allot.v1.ReadBlobResponse.data")
        .bytes(".allot.v1.BackupPart.state")
        .bytes(".allot.v1.RestoreRequest.Piece.data")
        .bytes(".allot.v1.StepWrite.data")
        .bytes(".allot.v1.SecretBytes.data")
        .skip_debug([".allot.v1.SecretBytes"])
        .compile_fds(descriptors)?;
    Ok(())
}
