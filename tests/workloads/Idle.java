import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/** Keeps 32 MiB outside the Java heap, in blocks of malloc's, and then waits. */
public class Idle {
    public static void main(String[] arguments) throws InterruptedException {
        List<ByteBuffer> buffers = new ArrayList<>();
        for (int size = 1 << 14; size <= 1 << 24; size *= 2) {
            buffers.add(ByteBuffer.allocateDirect(size));
        }
        // The compiler's threads go on for a moment.
        Thread.sleep(300);
        System.err.println("idle");
        Thread.sleep(400_000);
        System.err.println(buffers.size());
    }
}
