import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/** Its method `remember` keeps 20,000 buffers of 1,001 bytes outside Java's heap. It waits as work.h's step() does. */
class Script {
    static final List<ByteBuffer> kept = new ArrayList<>();

    static void step() throws Exception {
        System.out.print('.');
        System.out.flush();
        System.in.read();
    }

    static void remember() {
        kept.add(ByteBuffer.allocateDirect(1001));
    }

    public static void main(String[] arguments) throws Exception {
        step();
        for (int i = 0; i < 20_000; i++) remember();
        step();
    }
}
