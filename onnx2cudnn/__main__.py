from onnx2cudnn._cli import main

main(prog_name="onnx2cudnn")
